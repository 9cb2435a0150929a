"""Decides where a validation's metrics run, and brings their scores back to training."""
from __future__ import annotations

import contextlib
import functools
import time
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from ..base.text import describe_error
from ..data.seeding import generator_states, generators_kept, restore_generators
from ..recovery.metrics import MetricGuard
from ..run.events import Listener, Position
from ..run.metrics import Metric, Scores
from ..run.protocol import Run
from ..stopping.agreement import Agreement
from ..stopping.requests import SUSPEND, Request
from ..stopping.supervisor import Supervisor
from . import code, objects, pending_files
from .adapter import Adapter
from .computation import Computation
from .logbook import Logbook
from .records import PENDING, Validation
from .waiting import PatientRanks

_STORED, _NOT_STORED, _DONE = 1, 2, 4  # what rank 0 tells the others
_POLL_SECONDS = 0.1


@dataclass
class _Pending:
    validation: Validation
    computation: Computation | None = None  # on rank 0, unless the scores are known already
    stored: bool = False  # all ranks know that a relaunch could score it
    of_this_launch: bool = True
    seconds_waited: float = 0


class Scorer(Listener):
    """At most one validation is pending. All ranks take its scores at the same safe point."""

    def __init__(self, run: Run, background: bool) -> None:
        self._run: Any = run
        self._background = background
        self.adapter = run.shared(Adapter)
        self.logbook = Logbook(run)
        self.ranks = PatientRanks()
        self._agreement = Agreement(run.ranks)
        self._supervisor = run.find(Supervisor)
        self._pending: _Pending | None = None
        self._saved_id: str | None = None  # of the validation that the checkpoint has as pending
        self._ready = False
        self._restoring = False  # a resume in mid-epoch has yet to undo what changes hooks' state
        self._next_id = _new_id()  # the checkpoint before a validation has that validation's
        # A stop came while training waited for the scores. Only rank 0's list has the predictions.
        self.kept_work: list[tuple[Metric, Any]] | None = None
        self.kept_context: dict[str, Any] = {}
        self._kept_generators: dict[str, Any] | None = None
        self._kept_in_the_trainer: dict[str, str] = {}  # the reason, by the metric's name
        self._said: set[str] = set()
        self.validation = Validation(0, None)  # the latest
        self.deferred = False  # whether the scores of the validation under way come later
        self.failure: str | None = None  # why the scores that came last are not complete
        run.parts['validation'] = self

    def state_dict(self) -> dict[str, Any]:
        pending, supervisor = self._pending, self._supervisor
        if pending and pending.computation and supervisor and supervisor.agreed & SUSPEND:
            pending.computation.wait_until_stored()
        return {'pending': pending.validation.id if pending else self._saved_id,
                'next': self._next_id if self._run.validation_pending else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._ready:  # in mid-epoch, a resume loads its state a second time
            self._saved_id = state.get('pending')
            self._next_id = state.get('next') or self._next_id

    def folder(self, validation: Validation) -> Path:
        return pending_files.folder_of(self._run.work_dir, validation.id)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._run.say(message)

    # The start of a launch.

    def on_ready(self, run: Run) -> None:
        self.adapter.attach(self)
        if self._supervisor is not None:
            # Until then a kill would lose the scores, which the checkpoint before would not.
            holds = self._supervisor.holds_saves
            self._supervisor.holds_saves = lambda: holds() or bool(
                self._pending and not self._pending.stored)
        validation = self.ranks.decide(self._take_up)
        self._saved_id, self._ready = None, True
        self._restoring = bool(run.position.inner_iter if run.by_epoch else run.position.iter)
        if validation is not None and not run.ranks.is_main:
            self._pending = _Pending(validation, stored=True)
        if self.ranks.share(self.kept_work is not None):
            self.kept_work = self.kept_work or []

    def on_epoch_ready(self, run: Run) -> None:
        self._restoring = False

    def _take_up(self) -> Validation | None:
        """Goes on with the validation that was pending in the checkpoint."""
        run, validation = self._run, self.logbook.open(self._saved_id)
        predicted = self.logbook.predicted(self._next_id)
        if validation is None and predicted is not None:
            with contextlib.suppress(Exception):  # then the validation predicts again
                self.kept_work, self._kept_generators = self._read_work(predicted)
                self.kept_context = predicted.context
                return None
        pending_files.remove_all_but(run.work_dir, validation.id if validation else None)
        if validation is None:
            return None
        self._pending = _Pending(validation, stored=True, of_this_launch=False)
        if validation.state == PENDING:
            try:
                work, generators = self._read_work(validation)
            except Exception as error:
                reason = f'its predictions could not be read back ({error})'
                run.warn(f'The validation after {validation} has no scores, because {reason}.')
                self.logbook.note_outcome(validation, {}, reason)
            else:
                run.say(f'The predictions of the validation after {validation} were kept, and '
                        'are scored now.')
                self._pending.computation = self._compute(validation, work, generators, False)
        return validation

    def _read_work(self, validation: Validation) -> tuple[list[tuple[Metric, Any]], dict[str, Any]]:
        predictions, generators = pending_files.read_predictions(self.folder(validation))
        metrics = self.adapter.metrics_of(validation)
        return [(_take(metrics, name), each) for name, each in predictions], generators

    # A validation.

    def _new_validation(self) -> Validation:
        position = self._run.position
        epoch = position.epoch + bool(position.inner_iter) if self._run.by_epoch else None
        own_id, self._next_id = self._run.ranks.share(self._next_id), _new_id()
        return Validation(position.iter, epoch, id=own_id, context={'position': list(position)})

    def on_validation_begin(self, run: Run) -> None:
        self._wait_and_deliver(self._heed_requests)
        self.validation = self._new_validation()
        self.deferred, self.failure = False, None

    def on_validation_skipped(self, run: Run, reason: str) -> None:
        self.kept_work = self._kept_generators = None
        self.logbook.note_outcome(self._new_validation(), {}, reason)

    def runs_in_the_trainer(self, metrics: list[Metric], method: str,
                            reason: str | None = None) -> bool:
        """`reason` is one that the stack knows of. Every rank must call, and all get one answer."""
        if not self._background:
            return True
        for metric in metrics:
            held = objects.tied_to_the_trainer(metric.owner)
            tracker = code.reports_by_itself(metric.owner, method)
            variable = code.changed_global(metric.owner, method)
            reason = reason or self._kept_in_the_trainer.get(metric.name) or (
                held and f'{metric.name} holds {held}') or (
                tracker and f'{metric.name} reports through `{tracker}`') or (
                variable and f'{metric.name} keeps state in the global `{variable}`')
        reason = next(filter(None, self.ranks.all_gather(reason)), None)
        if reason:
            self.say_once(f'The metrics run in the trainer, and training waits, because {reason}.')
        return bool(reason)

    def must_wait(self) -> bool:
        """Every rank must call, and all get one answer. A hook may exist on one rank alone."""
        reader = next(filter(None, self.ranks.all_gather(self.adapter.reader_of_scores())), None)
        if reader:
            self.say_once(f'Training waits for the scores of each validation, because {reader}.')
        return bool(reader)

    def score_now(self, work: list[tuple[Metric, Any]], keep: bool = False) -> Scores:
        """Every rank must call, and gets the scores. Only rank 0's `work` counts.

        `keep` says that a relaunch may take these predictions in place of predicting again.
        """
        pending = _Pending(self.validation, stored=True, of_this_launch=self.kept_work is None)
        if self.kept_work is not None:
            self._run.say('The predictions of this validation were kept, and are scored now.')
        generators = self._kept_generators or generator_states()
        self.kept_work = self._kept_generators = None
        if self._run.ranks.is_main:
            pending.computation = self._compute(self.validation, work, generators, keep)
            if keep or not pending.of_this_launch:
                self.logbook.note_predicted(self.validation)
        try:
            self._wait(pending, self._heed_requests)
            scores = self._conclude(pending)
        finally:
            if pending.computation is not None:
                pending.computation.close_once_stored()
        if pending.computation is not None:  # as if the metrics had drawn their numbers here
            restore_generators(pending.computation.generators)
        return scores

    def score_later(self, work: list[tuple[Metric, Any]]) -> None:
        """Every rank must call. Only rank 0's `work` counts."""
        run, validation = self._run, self.validation
        self.deferred, self._pending = True, _Pending(validation)
        if run.ranks.is_main:
            self._pending.computation = self._compute(validation, work, generator_states(), True)
        self.say_once('The metrics run in another process while training goes on. Their scores '
                      'are logged when they arrive, at the iteration that they belong to.')
        run.emit('on_scores_deferred', self.folder(validation))

    def _compute(self, validation: Validation, work: list[tuple[Metric, Any]],
                 generators: dict[str, Any], keep: bool) -> Computation:
        store = functools.partial(pending_files.write_predictions, self.folder(validation),
                                  [(metric.name, each) for metric, each in work], generators)
        return Computation(work, generators, store if keep else None,
                           lambda: self.adapter.as_at(validation), self._run.warn)

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self.kept_work = self._kept_generators = None
        if self.deferred:
            self.deferred = False
            self.logbook.note(self.validation)
        else:
            self.logbook.note_outcome(self.validation, metrics, self.failure or (
                None if metrics else 'its metrics gave no score'))
            self._remove_files()

    # The scores arrive.

    def _news(self, pending: _Pending, seconds: float = 0) -> int:
        if not self._run.ranks.is_main:
            return 0
        computation = pending.computation
        if computation is None:
            return _DONE
        computation.poll(seconds)
        return _DONE * computation.done | (
            0 if computation.storing else _NOT_STORED if computation.store_error else _STORED)

    def _note_stored(self, pending: _Pending, news: int) -> None:
        if news & _STORED and not pending.stored:
            pending.stored = True
            if self._supervisor is not None and not news & _DONE:
                self._supervisor.agreed |= Request.SAVE  # so that no relaunch predicts again

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        pending = self._pending
        if pending is None or self._restoring:
            return
        news = self._agreement.exchange(self._news(pending))
        self._note_stored(pending, news)
        if news & _NOT_STORED and pending.computation is not None:
            self.say_once('Training waits for the scores, because the predictions could not be '
                          f'kept for a relaunch: {pending.computation.store_error}.')
        # The next validation may write to the files that this one's metric is still reading.
        if news & (_DONE | _NOT_STORED) or run.validation_pending:
            self._wait_and_deliver(self._repeat_safe_point)
            if run.validation_pending:
                self._repeat_safe_point()  # its save may have been held back

    def on_before_end(self, run: Run) -> None:
        self._wait_and_deliver(self._heed_requests)

    def _repeat_safe_point(self) -> None:
        if self._supervisor is not None:
            self._supervisor.on_safe_point(self._run, False)

    def _heed_requests(self) -> None:
        if self._supervisor is not None:
            self._supervisor.heed_requests(self._run)

    def _wait(self, pending: _Pending, meanwhile: Callable[[], None]) -> None:
        run, began, seconds = self._run, time.monotonic(), 0.0
        while True:
            news = self._agreement.settle(self._news(pending, seconds))
            self._note_stored(pending, news)
            if news & _DONE:
                break
            if not seconds and pending is self._pending:
                run.say(f'Waiting for the scores of the validation after {pending.validation}.')
            meanwhile()
            if run.phase != 'validation':  # for the watchdog and the timer
                run.enter_phase('validation')
            seconds = _POLL_SECONDS
        pending.seconds_waited += time.monotonic() - began

    def _wait_and_deliver(self, meanwhile: Callable[[], None]) -> None:
        run, pending = self._run, self._pending
        if pending is None:
            return
        self._wait(pending, meanwhile)
        if run.phase != 'validation':
            run.enter_phase('validation')
        with generators_kept():
            scores = self._conclude(pending)
            self._pending = None
            self._deliver(pending.validation, scores)
            run.emit('on_late_scores', scores, self.folder(pending.validation))
        self._remove_files()
        if not run.validating:
            run.enter_phase('hooks')

    def _conclude(self, pending: _Pending) -> Scores:
        scores, self.failure = self.ranks.decide(lambda: self._outcome(pending))
        return scores

    def _outcome(self, pending: _Pending) -> tuple[Scores, str | None]:
        """Rank 0 calls when the other process is done, and computes what that could not."""
        validation, computation = pending.validation, pending.computation
        if computation is None:
            return {**validation.scores, **validation.texts}, validation.reason
        reasons = [self._go_without(pending, metric, MemoryError(
            f'twice, {reason}, most likely for lack of memory'))
            for metric, reason in computation.killed]
        for place, metric, predictions, reason in computation.left:
            self._run.warn(f'{metric.name} runs again in the trainer, because {reason}.')
            restore_generators(computation.generators)
            try:
                with self.adapter.as_at(validation):
                    computation.scores[place] = metric.compute(predictions)
            except Exception as error:
                # Stock would end here too. But kept predictions must not end every relaunch.
                if pending.of_this_launch and self._run.find(MetricGuard) is None:
                    raise
                reasons.append(self._go_without(pending, metric, error))
            else:
                self._kept_in_the_trainer[metric.name] = f'{metric.name} works only there'
            computation.generators = generator_states()
        scores = _merged([computation.scores[place] for place in sorted(computation.scores)])
        failure = '; '.join(filter(None, [validation.reason, *reasons])) or None
        if pending is self._pending:
            validation.seconds_saved = max(computation.seconds - pending.seconds_waited, 0)
            self.logbook.note_outcome(validation, scores, failure)
        guard = self._run.find(MetricGuard)
        if guard is not None:
            guard.check_budget()
        return scores, failure

    def _go_without(self, pending: _Pending, metric: Metric, error: Exception) -> str:
        guard = self._run.find(MetricGuard)
        if guard is not None:
            guard.note(metric.name, error, pending.validation.iteration)
        else:
            trace = ''.join(traceback.format_exception(type(error), error, error.__traceback__))
            self._run.logger.error(f'The validation after {pending.validation} has no score from '
                                   f'{metric.name}. Training goes on.\n{trace}')
        return f'{metric.name} failed with {describe_error(error)}'[:500]

    def _deliver(self, validation: Validation, scores: Scores) -> None:
        run = self._run
        if scores or not self.failure:
            run.late_position = Position(*validation.context['position'])
            try:
                with self.adapter.as_at(validation):
                    self.adapter.deliver(validation, scores, self.folder(validation))
            finally:
                run.late_position = None

    def _remove_files(self) -> None:
        if self._run.ranks.is_main:
            pending_files.remove_all_but(self._run.work_dir, None)

    # The end of a launch.

    def on_error(self, run: Run, error: BaseException) -> None:
        """A hook that ends training with `sys.exit()` must not cost the last scores."""
        pending = self._pending
        if (pending and pending.computation and not self.deferred and type(error) is SystemExit
                and not error.code):
            while not pending.computation.done:
                pending.computation.poll(_POLL_SECONDS)
            scores, self.failure = self._outcome(pending)
            self._deliver(pending.validation, scores)

    def on_close(self, run: Run) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and pending.computation is not None:
            pending.computation.close_once_stored()


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _take(metrics: list[Metric], name: str) -> Metric:
    for place, metric in enumerate(metrics):
        if metric.name == name:
            return metrics.pop(place)
    raise LookupError(f'the config no longer has {name}')


def _merged(parts: list[Scores]) -> Scores:
    scores: Scores = {}
    for part in parts:
        for name in part.keys() & scores.keys():
            raise ValueError(f'Two metrics have a score named {name}. Give them different '
                             'prefixes.')
        scores.update(part)
    return scores
