from __future__ import annotations

import contextlib
import math
import os
import time
import uuid
from typing import Any

from torch.utils.data import DataLoader

from ..base import arguments, torch_internals
from ..base.arguments import describe_duration
from ..hangs.report import HangReport
from ..hangs.startup import DEFAULT_TIMEOUT
from ..hangs.watchdog import Dump, Progress, Startup, Watchdog
from ..hangs.workers import Watched
from ..run.events import Listener, Step
from ..run.probe import StepProbe
from ..run.protocol import Run
from ..stopping import status
from ..stopping.scheduler_link import SchedulerLink
from ..stopping.supervisor import Supervisor

_DEFAULT_SECONDS = 600
_LEAD_SECONDS = 60  # to report and to requeue


class HangWatchdogHook(Listener):
    """Ends a job that makes no progress, after writing down where each rank is stuck.

    Args:
        timeout: The longest that training may stand still. It is shortened if need be, so that
            the process group's own timeout doesn't strike first.
        val_timeout: The same for validation, whose metrics may take long to compute.
    """

    def __init__(self, timeout: str | float = DEFAULT_TIMEOUT,
                 val_timeout: str | float = '2h') -> None:
        self.timeout = arguments.duration('timeout', timeout)
        self.val_timeout = arguments.duration('val_timeout', val_timeout)
        self._watchdog: Watchdog | None = None
        self._startup: Startup | None = None
        self._limit = self._timeout = self.timeout
        self._loaders: set[DataLoader] = set()
        self._iteration = self._moves = 0

    def on_setup(self, run: Run) -> None:
        run.shared(StepProbe).hold(self)
        run.batches.fresh_workers = True

    def on_prepare(self, run: Run) -> None:
        self._iteration, self._limit = run.position.iter, self.timeout
        self._watch(run, math.inf, math.inf, Startup(run.work_dir / '.mm_trainhooks.starting'))

    def on_start(self, run: Run) -> None:
        for loader in (run.loader, *run.val_loaders):
            if isinstance(loader, DataLoader) and loader not in self._loaders:
                self._loaders.add(loader)
                run.patches.set(loader, 'worker_init_fn', Watched(loader.worker_init_fn))

    on_epoch_ready = on_start  # a hook may have replaced a loader

    def on_ready(self, run: Run) -> None:
        group = _group_timeout(run)
        alarm = group - _LEAD_SECONDS if group > 2 * _LEAD_SECONDS else group / 2
        # A longer timeout was asked for on purpose, and all ranks may be slow at once.
        self._timeout = (min(self.timeout, alarm) if self.timeout <= max(group, _DEFAULT_SECONDS)
                         else self.timeout)
        self._iteration, self._limit = run.position.iter, self._timeout
        self._watch(run, alarm, group)
        why = (f' (the process group gives up after {describe_duration(group)})'
               if self._timeout < self.timeout else '')
        run.say(f'The job is ended if it stands still for {describe_duration(self._timeout)}{why}, '
                f'or for {describe_duration(self.val_timeout)} in validation.')

    def _watch(self, run: Run, alarm: float, group: float, startup: Startup | None = None) -> None:
        """Every rank must call. A new watcher takes over, with a copy of the run as it now is."""
        name = run.ranks.share(f'hang_{time.strftime("%Y%m%d_%H%M%S")}_{uuid.uuid4().hex[:4]}')
        report = HangReport(run.work_dir / name, run.ranks.rank, run.ranks.size)

        def on_hang(progress: Progress, dump: Dump) -> None:
            report.contribute(progress, dump, lambda text: _conclude(run, report, progress, text))

        def on_alarm(progress: Progress, dump: Dump) -> None:
            folder = report.leave_early(progress, dump)
            run.warn(f'No progress for {describe_duration(alarm)}. If a rank waits for another, '
                     f'the process group ends the job after {describe_duration(group)}, so the '
                     f'stacks are in {folder} already.')

        self._stop_watching()
        self._watchdog, self._startup = Watchdog(on_hang, report.begun, alarm, on_alarm,
                                                 startup), startup
        self.on_phase(run, run.phase)

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.close()
        if self._startup is not None:
            with contextlib.suppress(OSError):
                self._startup.path.unlink()
        self._watchdog = self._startup = None

    def on_phase(self, run: Run, phase: str) -> None:
        if phase == 'validation' and not run.ranks.is_main:
            # Until the next step is over: this rank may wait in it for rank 0's metrics.
            self._limit = max(self._timeout, self.val_timeout)
        self._moves += 1
        if self._watchdog is not None:
            limit = {'paused': math.inf, 'validation': self.val_timeout}.get(phase, self._limit)
            self._watchdog.note(self._iteration, self._moves, limit, phase)

    def on_validation_batch(self, run: Run, more: bool) -> None:
        self.on_phase(run, 'validation')

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self._moves += 1 << 32  # ahead of any rank that is still validating

    def on_step_end(self, run: Run, step: Step) -> None:
        self._iteration, self._moves, self._limit = run.position.iter, 0, self._timeout
        self.on_phase(run, run.phase)

    def on_end(self, run: Run) -> None:
        self._limit = max(self.timeout, self.val_timeout)  # closing hooks often run a test

    def on_close(self, run: Run) -> None:
        self._stop_watching()
        self._loaders.clear()


def _group_timeout(run: Run) -> float:
    if run.ranks.size == 1:
        return math.inf
    return (torch_internals.default_group_timeout() or run.ranks.timeout).total_seconds()


def _conclude(run: Run, report: HangReport, progress: Progress, verdict: str) -> None:
    """Runs in the watching process, whose copy of the run dates from when the watching began."""
    reason = f'no progress for {describe_duration(progress.timeout)}: {verdict}'
    run.logger.error("The job hangs, with %s. Each rank's stacks are in %s. Ending the job.",
                     reason, report.folder)
    supervisor = run.find(Supervisor)
    if supervisor is not None:
        fields = status.read(run.work_dir)
        if fields.get('launch_id') != supervisor.launch_id:  # it hangs before its first report
            fields = status.of_new_launch(run.work_dir, supervisor.launch_id)
        outcome: dict[str, Any] = {'requeued': False}
        # `mm-trainhooks run` starts the job again inside its allocation, which is quicker.
        if not os.environ.get('MM_TRAINHOOKS_RUN') and not fields.get('asked_to_stop'):
            link = getattr(supervisor, 'link', None) or SchedulerLink(run)
            outcome = link.requeue(fields.get('checkpoint'),
                                   fields.get('launches_without_progress', 0),
                                   supervisor.most_idle_launches)
        outcome.update(state='failed', reason=reason, hung=True)
        # Rank 0's heartbeat, or its error on losing a killed peer, may yet write over the status.
        status.note_failure(run.work_dir, supervisor.launch_id, outcome)
        status.write(run.work_dir, {**fields, **outcome,
                                    'iter': progress.iteration or fields.get('iter', 0)})
