"""Follows failures from one launch to the next, until a place is convicted or acquitted."""
from __future__ import annotations

import contextlib
import copy
import functools
import traceback
from dataclasses import replace
from typing import Any, Callable

from ..base.patching import Patches
from ..data.sample_notes import as_stored
from ..run.events import Listener, Step
from ..run.protocol import Run
from ..stopping import failures, status
from ..stopping.requests import SUSPENSIONS, Request
from ..stopping.supervisor import Supervisor
from . import advice, blame, ledger, relaunch, trail
from .casebook import MOST_IDLE_LAUNCHES, Casebook, Failure, Suspect
from .ledger import Incident, Ledger
from .samples import BadBatch
from .trail import Trail


class Inquiry(Listener):
    """Every rank must construct one, when rank 0 holds the work dir's lock."""

    def __init__(self, run: Run, record: Ledger) -> None:
        self._run, self._ledger = run, record
        self._supervisor = run.shared(Supervisor)
        self.casebook, self.starts_over = run.ranks.decide(self._review)
        self.trained = False  # in this launch
        self._predicting = False
        self._trail = Trail(run, self._supervisor.launch_id)
        self._sizes = advice.BatchSizes()
        self._patches = Patches()
        self._supervisor.requests.on_add = self._note_request
        self._supervisor.most_idle_launches = MOST_IDLE_LAUNCHES
        # A step that is left out on trial may have to be trained after all.
        self._supervisor.holds_saves = lambda: bool(self.casebook.on_trial)
        run.listen(self._trail)

    def _review(self) -> tuple[Casebook, bool]:
        run, casebook = self._run, Casebook.read(self._run.work_dir)
        for ending in trail.endings(run.work_dir):
            casebook.acquit_before(ending.reached)
            if ending.trained:
                casebook.on_trial = []
            if ending.failure is not None:
                incident = casebook.add(ending.failure).incident
                run.warn(f'The launch before this one failed {_where(incident)}: {incident.error}')
        starts_over = casebook.saved and not run.resumed
        if starts_over:
            casebook = Casebook(casebook.id)
        casebook.saved = run.resumed
        casebook.write(run.work_dir)
        return casebook, starts_over

    def _write(self) -> None:
        if self._run.ranks.is_main:
            self.casebook.write(self._run.work_dir)

    def _note_request(self, request: Request) -> None:
        if request in SUSPENSIONS:
            self._trail.note_stop_request()

    def on_saved(self, run: Run) -> None:
        if not self.casebook.saved:
            self.casebook.saved = True
            self._write()

    def note_trained(self, step: Step) -> None:
        self._sizes.note(step.batch)
        if not self.trained:
            self.trained, self.casebook.on_trial = True, []
            self._trail.note_trained()

    def guilty(self, kind: str, iteration: int | None,
               is_known: Callable[[Incident], bool]) -> list[Suspect]:
        """One failure is enough if `is_known` says that it repeats an incident."""
        return [each for each in self.casebook.suspects if each.incident.kind == kind
                and iteration in (None, each.incident.first)
                and (each.is_guilty or is_known(each.incident))]

    def convict(self, kind: str, iteration: int | None,
                is_known: Callable[[Incident], bool]) -> list[Suspect]:
        """Every rank calls. Returns the guilty, who are suspects no more."""
        guilty = self.guilty(kind, iteration, is_known)
        if guilty:
            self.casebook.suspects = [each for each in self.casebook.suspects if each not in guilty]
            for each in guilty:
                if kind == 'step' or (kind == 'sample' and not each.after_training):
                    self.put_on_trial(each.incident, each.after_training)
            self._write()
        return guilty

    def put_on_trial(self, incident: Incident, after_training: bool) -> None:
        if not self.trained:
            self.casebook.on_trial.append((incident.kind, incident.first, after_training))
            self._write()

    def close_trial(self) -> None:
        self.casebook.on_trial = []
        self._write()

    def on_step_begin(self, run: Run, step: Step) -> None:
        """Only a suspect step pays for noting which hook is running."""
        if any(each.incident.first == step.position.iter + 1 for each in self.casebook.suspects):
            for hook in blame.projects_hooks(run):
                for stage in ('before_train_iter', 'after_train_iter'):
                    self._patches.wrap(hook, stage, functools.partial(self._call_noted, hook))

    def _call_noted(self, hook: Any, original: Callable[..., Any], *args: Any,
                    **kwargs: Any) -> Any:
        self._trail.note_hook(type(hook).__name__)
        result = original(*args, **kwargs)
        self._trail.note_hook('')
        return result

    def stop_noting_hooks(self) -> None:
        self._patches.undo()

    def on_validation_begin(self, run: Run) -> None:
        self._predicting = run.position.iter > 0

    def on_validation_batch(self, run: Run, more: bool) -> None:
        self._predicting &= more

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self._predicting = False

    def judge(self, error: BaseException) -> dict[str, Any]:
        """This rank is going down, perhaps alone. Returns the fields for `status.json`."""
        run = self._run
        if failures.is_lost_peer(run, error):
            self._trail.note_lost_peer()
            return {}
        incident = self._incident(error)
        if not self._trail.give_account(incident) or incident is None:
            return {}  # another rank failed first, and this one perhaps only in its wake
        if status.read(run.work_dir).get('launches_without_progress', 0) >= MOST_IDLE_LAUNCHES:
            return {}
        run.logger.error(''.join(traceback.format_exception(type(error), error,
                                                            error.__traceback__)))
        suspect = copy.deepcopy(self.casebook).add(Failure(incident, True, self.trained))
        return relaunch.arrange(run, ' '.join(filter(None, [
            f'it failed {_where(incident)}, with {incident.first_line}.',
            'It has failed there before, so the next launch leaves that out.' if suspect.is_guilty
            else 'That is tried again, and left out if it keeps failing.',
            advice.on_steps(run, self._ledger.found, incident)])))

    def _incident(self, error: BaseException) -> Incident | None:
        """Returns the entry that would avoid this error, if any would."""
        run = self._run
        incident = Incident('step', [], run.ranks.rank, error=blame.describe(error))
        if self._predicting and isinstance(error, Exception):
            return replace(incident, kind='metric', action='', source=ledger.VALIDATION,
                           iterations=[(run.position.iter, run.position.iter)])
        for each in failures.fatal_samples(run, error):
            return replace(incident, kind='sample', action='', samples=[each.sample], fatal=True,
                           iterations=[(each.iteration, each.iteration)])
        if run.step is None or not (isinstance(error, BadBatch) or blame.arose_in_step(run, error)):
            return None
        iteration, hook = run.step.position.iter + 1, blame.raising_hook(run, error)
        with contextlib.suppress(Exception):  # after a device fault the batch cannot be read
            incident.large = self._sizes.large_in(run.step.batch) or None
        return replace(incident, iterations=[(iteration, iteration)],
                       samples=list(map(as_stored, run.step.indices or ())),
                       source=None if hook is None else type(hook).__name__)

    def on_end(self, run: Run) -> None:
        self.casebook.suspects = []
        self.close_trial()
        if run.ranks.is_main:
            trail.remove(self._trail.folder)
            with contextlib.suppress(ledger.LedgerError, OSError):
                summary = ledger.summary(ledger.read(run.work_dir))
                if summary:
                    run.warn(f'This run had incidents: {summary}. See {self._ledger.path}.')

    def on_close(self, run: Run) -> None:
        self._patches.undo()


def _where(incident: Incident) -> str:
    rank = f' on rank {incident.rank}' if incident.rank else ''
    if incident.kind == 'sample':
        return f'while loading sample {incident.samples[0]} for iteration {incident.first}{rank}'
    if incident.kind == 'metric':
        return f'in the validation after iteration {incident.first}{rank}'
    return f'in the step at iteration {incident.first}{rank}'
