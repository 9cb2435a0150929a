"""Puts the ledger in force, and adds to it the steps and updates that fail.

Nothing is unwound in a process whose collectives may be broken: a step that fails ends its launch.
Once it has failed often enough (see `casebook.py`), the next launch leaves it out.
"""
from __future__ import annotations

import contextlib
import functools
import logging
import sys
from dataclasses import asdict, dataclass, replace
from typing import Any, Callable, Mapping, NoReturn, Sequence

from torch.optim import Optimizer

from ..data.sample_files import files_of
from ..data.sample_notes import as_stored
from ..gradients.gate import MOST_SKIPS, GradientGate, UpdatePolicy
from ..gradients.nonfinite import Fault, to_blame
from ..resume.resumer import Resumer
from ..resume.settings import Settings
from ..run import Suspended
from ..run.events import Listener, Step
from ..run.metrics import Metrics
from ..run.protocol import Run
from ..stopping.requests import Request
from ..stopping.supervisor import Supervisor
from . import advice, ledger, relaunch, rollback
from .budgets import Budgets, RecoveryError
from .casebook import Suspect
from .divergence import DivergenceGuard
from .inquiry import Inquiry
from .ledger import Incident, Ledger
from .metrics import MetricGuard
from .responses import Responses
from .samples import SampleReplacer

_MOST_RAISES = 3  # with no update between them; each costs a launch
_LEFT_OUT = ('step', 'divergence')


class _GoingBack(SystemExit):
    """All ranks leave together, with the rollback in the ledger."""


@dataclass
class _Progress:
    """State that is the same on all ranks, and is saved."""

    updated: bool = False  # ever
    failures: int = 0  # since the last update
    failing_since: int = 0
    pending: int = 0  # iterations in the accumulation under way
    stride: int = 1  # the most that one has had

    def note_failure(self, iteration: int) -> None:
        self.failing_since = self.failing_since if self.failures else iteration
        self.failures += 1


class Recoverer(UpdatePolicy, Listener):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._supervisor = run.shared(Supervisor)
        self._supervisor.judge = self._judge
        run.shared(GradientGate).policy = self
        self._progress = _Progress()
        self._inquiry: Inquiry | None = None
        self._passing = contextlib.ExitStack()
        self._verdict: dict[str, Any] = {}
        # Of the step under way:
        self._allowed = False
        self._loss: float | None = None
        self._save_soon = False

    def configure(self, budgets: Budgets, spike: float | None) -> None:
        """Every rank must call, during set-up: the ledger bears on the choice of a checkpoint."""
        run = self._run
        self._budgets = replace(budgets, dataset_size=lambda: _size(run.loader.dataset),
                                advise=functools.partial(advice.on_steps, run))
        self._ledger = Ledger(run.work_dir, [], run.logger.error)
        self._rewind = run.shared(Settings).rewind
        self._follow(run.ranks.decide(lambda: ledger.read(run.work_dir)))
        self._guard = DivergenceGuard(run, self._ledger, spike)
        self._replacer = SampleReplacer(run, self._ledger, self._budgets, self._will_pass_over)
        run.listen(run.provide(MetricGuard(run, self._ledger, self._budgets)))
        run.shared(Metrics).wrap_validation(run.patches, self._validate_unless_skipped)

    def _follow(self, incidents: list[Incident]) -> None:
        self._ledger.follow(incidents)
        self._tell_rewind()

    def _tell_rewind(self) -> None:
        incidents = self._ledger.found
        self._rewind.passed_over = [span for each in ledger.in_force(incidents, *_LEFT_OUT)
                                    for span in each.iterations]
        self._rewind.restored = [span for each in incidents if each.action == ledger.ACCEPTED
                                 for span in each.iterations
                                 if span not in self._rewind.passed_over]

    @property
    def inquiry(self) -> Inquiry:
        assert self._inquiry is not None
        return self._inquiry

    def on_prepare(self, run: Run) -> None:
        self._inquiry = Inquiry(run, self._ledger)
        self._ledger.owner = self._inquiry.casebook.id
        run.listen(self._inquiry)

    def on_ready(self, run: Run) -> None:
        """Only now is the position final, whatever the checkpoint had to wait for."""
        if self._ledger.found:
            self._reconsider(run)
        self.inquiry.casebook.acquit_before(run.position.iter + 1)
        for suspect in self.inquiry.convict('sample', None, self._was_fatal):
            self._leave_out_sample(run, suspect)
        self._replacer.begin()
        self._rewind.reach = rollback.reach(run, self._budgets, self._progress.stride)
        # An early checkpoint is something to go back to, and fixes a seed that was left open.
        self._save_soon = not run.shared(Resumer).already_saved

    def _reconsider(self, run: Run) -> None:
        starts_over, before = self.inquiry.starts_over, len(self._ledger.found)
        self._follow(run.ranks.decide(
            lambda: self._ledger.forget_own(None if starts_over else run.position.iter)))
        if starts_over and len(self._ledger.found) < before:
            run.say('RecoveryHook does not follow the incidents of the earlier run in this work '
                    f'dir, because this one starts from nothing. See {ledger.PREVIOUS_NAME}.')
        if self._ledger.found:
            run.say(f'RecoveryHook follows {self._ledger.path}: '
                    f'{ledger.summary(self._ledger.found)}.')
        for sentence in self._ledger.out_of_reach(run.ranks.size, run.max_iters):
            run.warn(sentence)

    def _enter(self, incident: Incident, add: Callable[[list[Incident]], str | None]) -> None:
        """Every rank must call. `add` edits the ledger, and returns why the run ends if it does."""
        def decide() -> Incident:
            with self._ledger.editing() as incidents:
                ending = add(incidents)
                if ending:
                    self._lift_unproven(incidents)
            if ending:
                raise RecoveryError(ending)
            return incident

        # Not the file's whole content: a person's edits wait for the next launch.
        self._ledger.follow_also(self._run.ranks.decide(decide))
        self._tell_rewind()
        self._supervisor.note_incident(str(incident).partition(':')[0])

    def _lift_unproven(self, incidents: list[Incident]) -> None:
        """What has not helped must not hold for a fixed config, or on a sound machine."""
        on_trial = {entry[:2] for entry in self.inquiry.casebook.on_trial}
        for each in incidents:
            if each.in_force and each.found_by == self._ledger.owner and (
                    (each.kind, each.first) in on_trial
                    or (each.kind in ('step', 'update') and not self._progress.updated)):
                each.action = ledger.UNDONE
        self.inquiry.close_trial()

    def _was_fatal(self, incident: Incident) -> bool:
        return any(each.fatal and each.samples == incident.samples
                   for each in ledger.in_force(self._ledger.found, 'sample'))

    def _leave_out_sample(self, run: Run, suspect: Suspect) -> None:
        """Leaves it out once, since storage may have been away, and for good if it fails again."""
        incident = suspect.incident
        if self._was_fatal(incident):
            incident.iterations, incident.rank = [(incident.first, run.max_iters)], None
        incident.files = files_of(run.loader.dataset, incident.samples[0])

        def add(incidents: list[Incident]) -> str | None:
            if len(self.inquiry.casebook.on_trial) >= _MOST_RAISES and not suspect.after_training:
                return self._budgets.stop(incidents, incident, 'not one sample has loaded',
                                          cause='the storage or the machine is at fault')
            return self._budgets.admit(incidents, incident)

        self._enter(incident, add)
        run.warn(f'RecoveryHook puts another sample in the place of {incident.samples[0]}, which '
                 f'keeps ending the launch: {incident}')

    def _repeats_an_incident(self, incident: Incident) -> bool:
        """The same error in the very next step, or in another short batch, has recurred too."""
        def is_short(each: Incident) -> bool:
            return advice.is_short(self._run, each.samples)

        # An incident that has no samples is the account of a silent end, or of a crash.
        return bool(incident.samples) and any(
            each.gist == incident.gist and each.last < incident.first
            and (each.last + 1 == incident.first or (is_short(each) and is_short(incident)))
            for each in ledger.in_force(self._ledger.found, 'step'))

    def _will_pass_over(self, iteration: int) -> bool:
        return bool(self._ledger.at(iteration, *_LEFT_OUT)) or bool(
            self.inquiry.guilty('step', iteration, self._repeats_an_incident))

    def _leave_out_step(self, run: Run, suspect: Suspect) -> None:
        """Every rank must call, as the step that keeps failing comes up."""
        incident, progress, budgets = suspect.incident, self._progress, self._budgets
        iteration, on_trial = incident.first, self.inquiry.casebook.on_trial
        untrained = self._ledger.at(iteration, *_LEFT_OUT)
        in_a_row = not untrained and progress.failures + 1 >= _MOST_RAISES
        # Going back helps only if the machine can train: it just has, or did when this began.
        if in_a_row and progress.updated and (not on_trial or (on_trial[0][2] and all(
                kind != 'divergence' for kind, _, _ in on_trial))):
            self._go_back(run, self._guard.onset(progress.failing_since), iteration,
                          f'{_MOST_RAISES} steps in a row failed, the last with {incident.error}')

        def add(incidents: list[Incident]) -> str | None:
            if untrained and incident.source in (None, *(each.source for each in untrained)):
                return budgets.stop(incidents, incident, 'the step fails even untrained')
            if in_a_row and progress.updated:
                return budgets.stop(incidents, incident, 'every step fails, whatever its batch',
                                    cause='the machine is at fault, or the code has changed')
            if in_a_row:
                return self._stop_at_the_start(incidents, incident)
            return budgets.admit(incidents, incident)

        self._enter(incident, add)
        words = budgets.advise(self._ledger.found, incident)
        if words:
            run.warn(f'RecoveryHook: {words}')

    def _validate_unless_skipped(self, validate: Callable[..., Any], *args: Any,
                                 **kwargs: Any) -> Any:
        """The whole of it is skipped, since a score of the other samples would not be the set's."""
        run, iteration = self._run, self._run.position.iter
        for suspect in self.inquiry.convict('metric', iteration, lambda incident: False):
            self._enter(suspect.incident,
                        lambda incidents, new=suspect.incident: self._budgets.admit(incidents, new))  # type: ignore[misc]
        for each in self._ledger.at(iteration, 'metric'):
            if each.source == ledger.VALIDATION:
                run.warn(f'RecoveryHook skips this validation: {each}')
                run.validation_pending = False
                run.emit('on_validation_skipped', each.first_line or f'{ledger.NAME} lists it')
                return None
        return validate(*args, **kwargs)

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._allowed, self._loss = False, None
        progress, iteration = self._progress, step.position.iter + 1
        progress.pending = progress.pending + 1 if run.gradients_pending else 1
        if progress.pending > progress.stride:
            progress.stride = progress.pending
            self._rewind.reach = rollback.reach(run, self._budgets, progress.stride)
        if self.inquiry.casebook.suspects:
            for suspect in self.inquiry.convict('step', iteration, self._repeats_an_incident):
                self._leave_out_step(run, suspect)
        reasons = self._ledger.at(iteration, *_LEFT_OUT)
        if reasons:
            step.passed_over = self._save_soon = True
            names = {each.source for each in reasons}
            self._passing.enter_context(run.shared(Responses).passing_over(
                [hook for hook in run.hooks if type(hook).__name__ in names]))
            for each in reasons:
                if not each.covers(iteration - 1):
                    run.say(f'RecoveryHook trains nothing here: {each}')
            if all(each.kind == 'step' and each.is_failure for each in reasons):
                progress.note_failure(iteration)

    def _name(self, optimizer: Optimizer) -> str | None:
        numbers = {id(each): number for number, each in enumerate(self._run.optimizers, 1)}
        return f'optimizer {numbers.get(id(optimizer))}' if len(numbers) > 1 else None

    def wants_drop(self, optimizer: Optimizer) -> bool:
        step = self._run.step
        assert step is not None
        listed = [each for each in self._ledger.at(step.position.iter + 1, 'update')
                  if each.source is None or self._name(optimizer) in (None, each.source)]
        if listed and not step.passed_over:
            self._run.say(f'RecoveryHook drops this update: {listed[0]}')
            self._progress.note_failure(step.position.iter + 1)
        return bool(listed) or step.passed_over

    def on_allowed(self, loss: float | None) -> None:
        self._allowed, self._loss = True, loss

    def on_step_end(self, run: Run, step: Step) -> None:
        self.inquiry.stop_noting_hooks()  # first, since its patches lie on top
        if step.passed_over:
            self._passing.close()
            if self._progress.pending > 1 and not run.gradients_pending:
                for optimizer in run.optimizers:
                    optimizer.zero_grad()  # the rest of the accumulation, never to be reduced
        else:
            self.inquiry.note_trained(step)
        if self._allowed:
            self._after_update(run, step)

    def _after_update(self, run: Run, step: Step) -> None:
        self._progress.updated, self._progress.failures = True, 0  # only now: a hook may raise
        if self._save_soon:
            self._save_soon = False
            self._supervisor.agreed |= Request.SAVE
        stride = self._progress.stride
        alarm = None if self._loss is None else self._guard.note(step, self._loss, stride)
        if alarm is None:
            return
        rise, needless = alarm
        if not needless:
            self._go_back(run, rise.onset, rise.established, str(rise))
        self._leave(run, f'rollback before iteration {rise.established} lifted',
                    f'{rise} although the steps before were skipped, so the data causes that '
                    'rise, and those steps are trained after all')

    def on_dropped(self, optimizer: Optimizer, faults: Sequence[Fault], message: str) -> None:
        run = self._run
        assert run.step is not None
        progress, iteration = self._progress, run.step.position.iter + 1
        progress.note_failure(iteration)
        run.warn(f'RecoveryHook drops this update. {message}')
        blamed = to_blame(faults)[0]
        known = bool(blamed.losses) or run.ranks.size == 1
        incident = Incident('update', [(iteration, iteration)], blamed.rank if known else None,
                            list(map(as_stored, blamed.indices if known else ())),
                            source=self._name(optimizer), error=message)
        if progress.updated and (progress.failures > MOST_SKIPS or self._cannot_wait(iteration)):
            self._go_back(run, self._guard.onset(progress.failing_since), iteration,
                          f'{progress.failures} updates in a row failed. {message}')

        def note() -> str | None:
            with self._ledger.editing() as incidents:
                if progress.failures > MOST_SKIPS:
                    self._lift_unproven(incidents)
                    return self._stop_at_the_start(incidents, incident)
                return self._budgets.admit(incidents, incident)

        ending = run.ranks.decide(note)
        if ending:
            raise RecoveryError(ending)

    def _cannot_wait(self, iteration: int) -> bool:
        """Whether updates fail in a row, and the run or its budget ends before that could pass."""
        def no_room() -> bool:
            with self._ledger.editing() as incidents:
                return len(ledger.in_force(incidents, 'update')) >= self._budgets.max_steps

        return self._progress.failures >= _MOST_RAISES and (
            iteration == self._run.max_iters
            or (self._budgets.max_rollbacks > 0 and self._run.ranks.decide(no_room)))

    def _stop_at_the_start(self, incidents: list[Incident], last: Incident) -> str:
        return self._budgets.stop(
            incidents, last, 'not one update has succeeded, which points to the config or to the '
                             'machine')

    def _go_back(self, run: Run, onset: int, failed: int, error: str) -> NoReturn:
        """Every rank must call."""
        def decide() -> Incident:
            with self._ledger.editing() as incidents:
                ending = rollback.plan(run, self._budgets, incidents, onset, failed,
                                       self._progress.stride, error)
                if ending:
                    self._lift_unproven(incidents)
            if ending:
                raise RecoveryError(ending)
            return incidents[-1]

        incident = run.ranks.decide(decide)
        self.inquiry.put_on_trial(incident, True)
        self._leave(run, str(incident).partition(':')[0], str(incident))

    def _leave(self, run: Run, incident: str, reason: str) -> NoReturn:
        """Every rank must call, once the ledger sends the next launch back."""
        self._supervisor.note_incident(incident)
        self._verdict = run.ranks.decide(lambda: relaunch.arrange(run, reason))
        raise _GoingBack

    def _judge(self, error: BaseException) -> dict[str, Any]:
        """This rank is going down, perhaps alone. Returns the fields for `status.json`."""
        if isinstance(error, RecoveryError):
            self._run.say(str(error), logging.ERROR)
            self._verdict = {'reason': str(error), 'relaunch': False}
        elif self._inquiry is not None and not self._verdict:
            self._verdict = self._inquiry.judge(error)
        return self._verdict

    def on_close(self, run: Run) -> None:
        self._passing.close()
        if self._verdict.get('relaunch'):  # in place of the error, which is in the log
            raise Suspended(relaunch.exit_code(run, self._verdict))

    def state_dict(self) -> dict[str, Any]:
        return {'progress': asdict(self._progress), 'samples': self._replacer.state_dict(),
                **self._guard.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._progress = _Progress(**state['progress'])
        self._replacer.load_state_dict(state['samples'])
        self._guard.load_state_dict(state)


def _size(dataset: Any) -> int:
    return len(dataset) if hasattr(dataset, '__len__') else sys.maxsize
