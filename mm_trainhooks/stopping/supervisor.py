"""Acts on requests at safe points: saves, suspends or cancels."""
from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Callable, Mapping, NoReturn

from ..checkpoints.debug_file import CrashRecorder
from ..checkpoints.lock import FolderInUseError
from ..resume.locks import Locks
from ..resume.periodic_saves import PeriodicSaves
from ..resume.resumer import Resumer
from ..resume.saver import Saver
from ..resume.settings import Settings
from ..run import Suspended
from ..run.events import Listener, Step
from ..run.protocol import Run
from . import status, torchrun
from .agreement import Agreement
from .failures import FirstFailure
from .overlap import Overlap
from .reporter import Reporter
from .requests import SUSPEND, SUSPENSIONS, Request, Requests
from .scheduler_link import MOST_LAUNCHES_WITHOUT_PROGRESS, SchedulerLink
from .signals import SignalTrap

_CTRL_C_EXIT_CODE = 130


class Supervisor(Listener):
    saver: Saver
    link: SchedulerLink
    _periodic: PeriodicSaves
    _overlap: Overlap

    def __init__(self, run: Run) -> None:
        self._settings = run.shared(Settings)
        self._settings.supervised = run.batches.shield_workers = True
        self._locks = run.shared(Locks)
        self._resumer = run.shared(Resumer)
        self._resumer.read_status = status.read
        run.shared(CrashRecorder)
        self._run = run
        self.requests = Requests()
        self.agreed = 0  # bits that all ranks know of, and that nobody has acted on yet
        self.reporter: Reporter | None = None
        # Told of this rank's error; may say in status fields what is to become of the run.
        self.judge: Callable[[BaseException], dict[str, Any]] = lambda error: {}
        # Whether periodic saves have to wait. All ranks must get the same answer.
        self.holds_saves: Callable[[], bool] = lambda: False
        self.most_idle_launches = MOST_LAUNCHES_WITHOUT_PROGRESS  # in a row, after failures
        self._agreement = Agreement(run.ranks)
        self._failures = FirstFailure(run)
        self.launch_id = self._failures.launch_id
        self._trap = SignalTrap(self.requests)
        self._outcome: dict[str, Any] = {}
        self._cut_short = False  # an error has ended an overlap
        self._started = False
        self._progressed = False
        self._can_stop_validation = False
        self._cancel_reason = 'the loop was told to stop'
        self._steps_to_stop = 1
        self._steps_pending = 0
        self._clock = time.monotonic()

    def on_load(self, run: Run) -> None:
        if self._locks.held and self.reporter is None:
            self.reporter = Reporter(run, self.requests, self.launch_id, self._locks.held[0])
            self.reporter.note(most_idle_launches=self.most_idle_launches)
            self._failures.clear_earlier_launches()

    @property
    def _fields(self) -> Mapping[str, Any]:
        return self.reporter.fields if self.reporter else {}

    def _report(self, **fields: Any) -> None:
        if self.reporter is not None:
            self.reporter.update(**fields)

    def note_incident(self, description: str) -> None:
        """The run has got further without a save: it has found a way past a failure."""
        self._report(incident=description, launches_without_progress=1)

    def on_start(self, run: Run) -> None:
        self.saver = Saver(run, self._resumer, self._note_save)
        self._started = True
        if self.reporter is not None:
            self.reporter.note(
                save_seconds=self._fields.get('save_seconds', self.saver.guess_seconds()))
            self.reporter.training_begins(self.saver.latest)
        if run.nothing_to_do:
            self._report(state=self._resumer.ended_before, launches_without_progress=0,
                         reason=f'it was already {self._resumer.ended_before}')
            return
        signals = self._trap.install()
        self.link = SchedulerLink(run)
        self._overlap = run.provide(Overlap(run, self.link.deadline))
        self._periodic = PeriodicSaves(run, self.saver)
        if self._resumer.ended_before == 'cancelled':
            self.requests.add(Request.CANCEL, 'it was cancelled before')
        self._report(deadline=self.link.deadline.end)
        run.say(f'mm_trainhooks {"; ".join(self._describe(signals))}.')

    def _describe(self, signals: bool) -> list[str]:
        settings, seeds = self._settings, self._run.batches.seeds
        parts = [f'saves and exits on {", ".join(self._trap.names)} and Ctrl-C' if signals else
                 'cannot handle signals, because training is not in the main thread']
        if settings.automatic:
            parts += [self._periodic.describe(),
                      f'seeds by position from seed {seeds.seed}' if seeds
                      else 'is not bit-exact, because exact=False']
        return parts + self.link.describe()

    def _note_save(self, path: Path | None, seconds: float, error: str | None) -> None:
        if self.reporter is not None and path is not None:
            if self._progressed:
                self.reporter.note(launches_without_progress=0)
            self._report(checkpoint=self.reporter.relative(path), save_seconds=seconds,
                         save_error=None)
        else:
            self._report(save_error=error)

    def on_step_begin(self, run: Run, step: Step) -> None:
        if not self._progressed:
            self._clock = time.monotonic()  # starting workers says nothing about later steps

    def on_step_end(self, run: Run, step: Step) -> None:
        self._progressed = True
        now = time.monotonic()
        self.link.deadline.note_step(now - self._clock)
        self._clock = now
        if self.link.wants_stop(run.position.iter):
            self.requests.add(Request.PREEMPT, 'the cluster asked for it')

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        self.saver.poll()
        if self._overlap.under_way:
            self._suspend_after_overlap(run)
            self._clock = time.monotonic()
            return
        pending = run.gradients_pending
        if between_steps:
            self._steps_pending = self._steps_pending + 1 if pending else 0
            self._steps_to_stop = max(self._steps_to_stop, self._steps_pending + 1)
        self._look_around(run)
        agree = self._agreement.exchange if between_steps else self._agreement.settle
        self.agreed |= agree(self.requests.take())
        if not pending:
            self._act(run)
        elif self.agreed & SUSPEND and run.validation_pending:
            run.say('Gradients are half accumulated, so the stop waits for this validation and '
                    'the next optimizer step.')
        self._clock = time.monotonic()

    def _look_around(self, run: Run) -> None:
        if run.should_stop:
            self.requests.add(Request.CANCEL, 'should_stop was set')
        if self.reporter is None:
            return
        self._locks.check()
        if self._periodic.wants_a_save():
            self.requests.add(Request.SAVE)
        # A validation that won't fit is left to the next launch, unless this is that launch.
        fields = self.reporter.fields
        validation = fields.get('validation_seconds', 0) if (
            run.validation_pending and self._progressed) else 0
        self._watch_deadline(run, fields['save_seconds'], validation)

    def _watch_deadline(self, run: Run, save_seconds: float, other_seconds: float = 0) -> None:
        steps = self._steps_to_stop + 1 + (run.ranks.size > 1) + self._overlap.steps
        if self.requests.reason(Request.PREEMPT) is None and self.link.time_is_up(
                steps, save_seconds, other_seconds):
            self.requests.add(Request.PREEMPT, self.link.deadline.reason)

    def _act(self, run: Run) -> None:
        if self.agreed & Request.CANCEL and not run.complete:
            self._cancel_reason = self._reason(run, Request.CANCEL)
            run.cancel()
        if self.agreed & SUSPEND:
            if self._progressed:
                self._overlap.begin(hurried=self._suspension is not Request.PAUSE)
            self.saver.save_now()
            self._suspend_after_overlap(run)
        elif not self.holds_saves():
            self._periodic.save_if_due(self.take(Request.SAVE))

    def _suspend_after_overlap(self, run: Run) -> None:
        if not self._overlap.goes_on():
            self._suspend(run)

    def take(self, request: Request) -> bool:
        """Whether the ranks have agreed on `request` since it was last taken; alike on all."""
        agreed, self.agreed = self.agreed & request, self.agreed & ~request
        return bool(agreed)

    def _reason(self, run: Run, request: Request) -> str:
        reasons = run.ranks.all_gather(self.requests.reason(request))
        rank, reason = next(item for item in enumerate(reasons) if item[1] is not None)
        return f'{reason} on rank {rank}' if rank else str(reason)

    @property
    def _suspension(self) -> Request:
        return next(request for request in SUSPENSIONS if self.agreed & request)

    def _suspend(self, run: Run) -> NoReturn:
        """The run is saved: requeue and exit. Every rank enters."""
        request = self._suspension
        reason = self._reason(run, request)
        self._agreement.finish()
        self._trap.linger()
        self._report(state='suspended', reason=reason)
        how = 'Run the same command' if self._settings.automatic else 'Run again with --resume'
        run.say(f'Suspended at {run.position}: {reason}. {how} to go on.')
        requeued = request is Request.PREEMPT and run.ranks.decide(self._requeue)['requeued']
        run.emit('on_suspend')
        run.flush_logs()
        if request is not Request.PREEMPT:
            torchrun.prevent_restart()
        run.ranks.all_gather(None)  # torchrun ends all ranks once one of them exits
        raise Suspended(self._exit_code(requeued))

    def _exit_code(self, requeued: bool) -> int:
        return (_CTRL_C_EXIT_CODE if self._suspension is Request.INTERRUPT
                else 0 if requeued else self._settings.exit_code)

    def _suspend_despite(self, run: Run, error: Exception) -> None:
        """An overlap has failed, perhaps because the signal also ended a helper process.

        The run is saved, so it is suspended as it would be without an overlap. No collective is
        possible, so the rank that failed first requeues.
        """
        self._trap.linger()
        run.logger.error('An iteration of the overlap failed. The run was saved before it, and is '
                         'suspended. The next launch trains that iteration again.', exc_info=error)
        own = {'state': 'suspended', 'reason': (
            f'it was asked to stop, and its overlap failed on rank {run.ranks.rank}')}
        self._cut_short, self._outcome = True, self._failures.note(error, own)
        if self._suspension is not Request.PREEMPT:
            torchrun.prevent_restart()
        elif self._outcome == own:
            self._outcome.update(self._requeue())
            self._failures.amend(self._outcome)

    def _requeue(self) -> dict[str, bool]:
        latest = self.saver.latest
        outcome = self.link.requeue(None if latest is None else str(latest),
                                    self._fields.get('launches_without_progress', 0))
        self._report(**outcome)
        return outcome

    def on_validation_begin(self, run: Run) -> None:
        self._validation_began = time.monotonic()
        self._can_stop_validation = self.saver.began_at_this_iteration
        if self._can_stop_validation:
            self.agreed |= self._agreement.exchange(Request.VALIDATING)

    def on_validation_batch(self, run: Run, more: bool) -> None:
        self.saver.poll()
        # A rank that is out of batches keeps answering until all are, so the rounds match up.
        while self._can_stop_validation:
            if self.reporter is not None:
                self._watch_deadline(run, 0)
            bits = self._agreement.exchange(self.requests.take() | Request.VALIDATING * more)
            self.agreed |= bits
            if self.agreed & SUSPEND and not self.agreed & Request.CANCEL:
                if self.saver.durable_at_this_iteration():
                    self._suspend(run)
                self._can_stop_validation = False  # the save failed; try again afterwards
            if more:
                return
            if not bits & Request.VALIDATING:
                self._can_stop_validation = False

    def heed_requests(self, run: Any) -> None:
        """Every rank calls again and again while all wait, in a validation or after training."""
        self.saver.poll()
        if self.reporter is not None:
            self._watch_deadline(run, 0 if run.validating else self._fields['save_seconds'])
        self.agreed |= self._agreement.settle(self.requests.take())
        if run.validating:
            if (self.agreed & SUSPEND and not self.agreed & Request.CANCEL
                    and self.saver.durable_at_this_iteration()):
                self._suspend(run)
            if self._can_stop_validation:  # batches follow, and expect a round to be under way
                self._agreement.exchange(Request.VALIDATING)
        elif self.agreed & SUSPEND:
            self._report(closing=not run.complete)  # a cancelled run goes on only to close
            self.saver.save_now(None if run.complete else 'cancelled')
            self._suspend(run)
        elif run.complete and not self.holds_saves() and self.take(Request.SAVE):
            self.saver.save_in_background()

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self._progressed = True
        self._clock = time.monotonic()
        if self.reporter is not None:
            self.reporter.note(validation_seconds=self._clock - self._validation_began)

    def on_end(self, run: Run) -> None:
        self._agreement.finish()
        ended = 'finished' if run.complete else 'cancelled'
        self._report(closing=True)
        self.saver.save_now(ended)
        reason = None if run.complete else self._cancel_reason
        if reason:
            run.say(f'Cancelled at {run.position}: {reason}.')
        # The run has ended only once the closing hooks have too.
        self._outcome = {'state': ended, 'closing': False, 'launches_without_progress': 0,
                         'reason': reason or self._fields.get('save_error')}

    def on_pause(self, run: Run, paused: bool) -> None:
        if paused:
            self._trap.uninstall()
        else:
            self._trap.install()
            self._clock = time.monotonic()

    def on_error(self, run: Run, error: BaseException) -> None:
        self._outcome = {}
        self.on_load(run)  # it may not have come to that
        if isinstance(error, FolderInUseError):  # then the folder is not ours to write in
            return
        verdict, overlap = self.judge(error), run.find(Overlap)
        if not verdict and isinstance(error, Exception) and overlap and overlap.under_way:
            self._suspend_despite(run, error)
        else:
            self._report(**self._failures.note(error, verdict))

    def on_close(self, run: Run) -> None:
        if self._cut_short:
            self._overlap.end()
        try:
            if self._started:
                self.saver.close()
        finally:
            self._trap.uninstall()
            if self._outcome:
                self._report(**self._outcome)
            if self.reporter is not None:
                self.reporter.close()
        if self._cut_short:  # in place of the error, which is in the log
            raise Suspended(self._exit_code(self._outcome.get('requeued', False)))
