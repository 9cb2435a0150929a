"""Puts the ledger in force, and adds to it the steps and updates that fail.

Nothing is unwound in a process whose collectives may be broken: what cannot be mended on the spot
is noted, and the next launch leaves it out.
"""
from __future__ import annotations

import contextlib
import logging
import traceback
from dataclasses import asdict, dataclass
from typing import Any, Mapping, Sequence

from torch.optim import Optimizer

from ..gradients.gate import MOST_SKIPS, GradientGate, Referee
from ..gradients.nonfinite import Fault, to_blame
from ..resume.resumer import Resumer
from ..resume.settings import Settings
from ..run import Suspended
from ..run.events import Listener, Step
from ..run.protocol import Run
from ..stopping.requests import Request
from ..stopping.supervisor import Supervisor
from . import blame, ledger, relaunch, rollback
from .budgets import Budgets, RecoveryError, stop
from .ledger import Incident, Ledger
from .loss_watch import LossWatch, Update
from .metrics import MetricGuard
from .responses import Responses
from .samples import BadBatch, SampleMender

_MOST_RAISES = 3  # with no update between them; each costs a launch
_LEFT_OUT = ('step', 'divergence')


class _GoingBack(SystemExit):
    """All ranks leave together, with the rollback in the ledger."""


@dataclass
class _Progress:
    """Alike on all ranks, and saved."""

    updated: bool = False  # ever
    failures: int = 0  # since the last update
    failing_since: int = 0
    pending: int = 0  # iterations in the accumulation under way
    stride: int = 1  # the most that one has had

    def note_failure(self, iteration: int) -> None:
        self.failing_since = self.failing_since if self.failures else iteration
        self.failures += 1


class Recoverer(Referee, Listener):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._supervisor = run.shared(Supervisor)
        self._supervisor.judge = self._judge
        run.shared(GradientGate).referee = self
        self._progress = _Progress()
        self._passing = contextlib.ExitStack()
        self._verdict: dict[str, Any] = {}
        # Of the step under way:
        self._allowed = False
        self._loss: float | None = None
        self._save_soon = False

    def configure(self, budgets: Budgets, spike: float | None) -> None:
        """Every rank must call, during set-up: the ledger bears on the choice of a checkpoint."""
        run = self._run
        self._budgets = budgets
        self._watch = None if spike is None else LossWatch(spike)
        self._ledger = Ledger(run.work_dir, run.ranks.decide(lambda: ledger.read(run.work_dir)),
                              run.logger.error)
        self._rewind = run.shared(Settings).rewind
        self._rewind.passed_over = [span for each in ledger.in_force(self._ledger.found, *_LEFT_OUT)
                                    for span in each.iterations]
        self._mender = SampleMender(run, self._ledger, budgets,
                                    lambda iteration: bool(self._ledger.at(iteration, *_LEFT_OUT)))
        run.listen(MetricGuard(run, self._ledger, budgets))

    def on_start(self, run: Run) -> None:
        run.batches.filters.append(self._mender.filter)
        self._rewind.reach = rollback.reach(run, self._budgets, self._progress.stride)
        # An early checkpoint is something to go back to, and fixes a seed that was left open.
        self._save_soon = not run.shared(Resumer).already_saved
        if self._ledger.found:
            run.say(f'RecoveryHook follows {self._ledger.path}: '
                    f'{ledger.summary(self._ledger.found)}.')
        if self._watch and len(run.optimizers) > 1:
            self._watch = None
            run.say('RecoveryHook does not watch for a rising loss: with several optimizers, as '
                    "in a GAN, one loss may rise with another's progress.")

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._allowed, self._loss = False, None
        progress, iteration = self._progress, step.position.iter + 1
        progress.pending = progress.pending + 1 if run.gradients_pending else 1
        if progress.pending > progress.stride:
            progress.stride = progress.pending
            self._rewind.reach = rollback.reach(run, self._budgets, progress.stride)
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
        name = self._name(optimizer)
        listed = [each for each in self._ledger.at(step.position.iter + 1, 'update')
                  if name is None or each.source in (None, name)]
        if listed and not step.passed_over:
            self._run.say(f'RecoveryHook drops this update: {listed[0]}')
            self._progress.note_failure(step.position.iter + 1)
        return bool(listed) or step.passed_over

    def on_allowed(self, loss: float | None) -> None:
        self._allowed, self._loss = True, loss

    def on_step_end(self, run: Run, step: Step) -> None:
        if step.passed_over:
            self._passing.close()
            if self._progress.pending > 1 and not run.gradients_pending:
                for optimizer in run.optimizers:
                    optimizer.zero_grad()  # the rest of the accumulation, never to be reduced
        if self._allowed:
            self._after_update(run, step)

    def _after_update(self, run: Run, step: Step) -> None:
        iteration = step.position.iter + 1
        self._progress.updated, self._progress.failures = True, 0  # only now: a hook may raise
        opens_epoch = run.by_epoch and step.position.inner_iter < self._progress.stride
        if self._save_soon:
            self._save_soon = False
            self._supervisor.agreed |= Request.SAVE
        if self._watch is None or self._loss is None:
            return
        outputs = step.outputs if isinstance(step.outputs, Mapping) else {}
        rate = run.optimizers[0].param_groups[0].get('lr')
        rise = self._watch.note(
            Update(iteration, self._loss, rate if isinstance(rate, float) else 0.0, opens_epoch),
            outputs.get('log_vars', outputs))
        if rise is None:
            return
        watch = self._watch
        reason = run.ranks.decide(lambda: watch.explain(rise))
        if reason is None:
            self._go_back(run, rise.onset, rise.established, str(rise))
        run.say(f'RecoveryHook: {rise}. That is taken for its new level, because {reason}.')
        watch.accept(rise)

    def on_dropped(self, optimizer: Optimizer, faults: Sequence[Fault], message: str) -> None:
        run = self._run
        assert run.step is not None
        progress, iteration = self._progress, run.step.position.iter + 1
        progress.note_failure(iteration)
        run.warn(f'RecoveryHook drops this update. {message}')
        blamed = to_blame(faults)[0]
        known = bool(blamed.losses) or run.ranks.size == 1
        incident = Incident('update', [(iteration, iteration)], blamed.rank if known else None,
                            list(map(ledger.as_stored, blamed.indices if known else ())),
                            source=self._name(optimizer), error=message)
        if progress.updated and (progress.failures > MOST_SKIPS or self._cannot_wait(iteration)):
            self._go_back(run, self._onset(), iteration,
                          f'{progress.failures} updates in a row failed. {message}')

        def note() -> str | None:
            with self._ledger.editing() as incidents:
                if progress.failures > MOST_SKIPS:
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

    def _onset(self) -> int:
        since = self._progress.failing_since
        return self._watch.began_to_rise(since) if self._watch else since

    def _stop_at_the_start(self, incidents: list[Incident], last: Incident) -> str:
        for each in ledger.in_force(incidents, 'step', 'update'):
            if each.is_failure:
                each.action = ledger.UNDONE  # a mended config starts with a clean slate
        return stop(incidents, last, 'not one update has succeeded, which points to the config')

    def _go_back(self, run: Run, onset: int, failed: int, error: str) -> None:
        """Every rank must call, and none returns."""
        def decide() -> dict[str, Any]:
            with self._ledger.editing() as incidents:
                ending = rollback.plan(run, self._budgets, incidents, onset, failed,
                                       self._progress.stride, error)
            if ending:
                raise RecoveryError(ending)
            return relaunch.arrange(run, str(incidents[-1]))

        self._verdict = run.ranks.decide(decide)
        raise _GoingBack

    def _judge(self, error: BaseException) -> dict[str, Any]:
        """This rank is going down, perhaps alone. Returns the fields for `status.json`."""
        run = self._run
        if isinstance(error, RecoveryError):
            run.say(str(error), logging.ERROR)
            self._verdict = {'reason': str(error), 'relaunch': False}
        elif isinstance(error, BadBatch) or blame.is_steps_fault(run, error):
            run.logger.error(''.join(traceback.format_exception(type(error), error,
                                                                error.__traceback__)))
            try:
                self._verdict = self._note_raise(run, error)
            except OSError as second:
                run.logger.error('%s could not be written: %s', self._ledger.path, second)
        return self._verdict

    def _note_raise(self, run: Run, error: BaseException) -> dict[str, Any]:
        assert run.step is not None
        step, progress = run.step, self._progress
        iteration = step.position.iter + 1
        hook = blame.raising_hook(run, error) if run.phase == 'hooks' else None
        incident = Incident('step', [(iteration, iteration)], run.ranks.rank,
                            list(map(ledger.as_stored, step.indices or ())),
                            source=hook and type(hook).__name__, error=blame.describe(error))
        progress.note_failure(iteration)
        with self._ledger.editing() as incidents:
            # Another rank may have failed first, and this one only in its wake.
            first = next((each for each in ledger.in_force(incidents, *_LEFT_OUT)
                          if each not in self._ledger.found and each.error), None)
            if first is not None:
                return {'state': 'suspended', 'reason': str(first), 'relaunch': True}
            if step.passed_over and (hook is None or incident.source in {
                    each.source for each in self._ledger.at(iteration, 'step')}):
                ending: str | None = stop(incidents, incident, 'the step fails even untrained')
            elif progress.failures < _MOST_RAISES or step.passed_over:
                ending = self._budgets.admit(incidents, incident)
            elif progress.updated:
                ending = rollback.plan(run, self._budgets, incidents, self._onset(), iteration,
                                       progress.stride, f'{progress.failures} steps in a row '
                                                        f'failed, the last with {incident.error}')
            else:
                ending = self._stop_at_the_start(incidents, incident)
        if ending:
            run.logger.error(ending)
            return {'reason': ending, 'relaunch': False}
        return relaunch.arrange(run, str(incidents[-1]))

    def on_end(self, run: Run) -> None:
        if run.ranks.is_main:
            with contextlib.suppress(ledger.LedgerError, OSError):
                summary = ledger.summary(ledger.read(run.work_dir))
                if summary:
                    run.warn(f'This run had incidents: {summary}. See {self._ledger.path}.')

    def on_close(self, run: Run) -> None:
        self._passing.close()
        if self._verdict.get('relaunch'):  # in place of the error, which is in the log
            raise Suspended(relaunch.exit_code(run, self._verdict))

    def state_dict(self) -> dict[str, Any]:
        return {'progress': asdict(self._progress), 'samples': self._mender.state_dict(),
                'losses': self._watch and self._watch.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._progress = _Progress(**state['progress'])
        self._mender.load_state_dict(state['samples'])
        if self._watch and state['losses']:
            self._watch.load_state_dict(state['losses'])
