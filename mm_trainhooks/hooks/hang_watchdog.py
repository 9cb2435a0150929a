from __future__ import annotations

import math
import os
import time
import uuid
from typing import Any

from ..base import arguments
from ..hangs.report import HangReport
from ..hangs.watchdog import Progress, Watchdog
from ..run.events import Listener, Step
from ..run.probe import StepProbe
from ..run.protocol import Run
from ..stopping import status
from ..stopping.supervisor import Supervisor


class HangWatchdogHook(Listener):
    """Ends a job that makes no progress, after writing down where each rank is stuck.

    Args:
        timeout: The longest that training may stand still.
        val_timeout: The same for validation, whose metrics may take long to compute.
    """

    def __init__(self, timeout: str | float = '10m', val_timeout: str | float = '2h') -> None:
        self.timeout = arguments.duration('timeout', timeout)
        self.val_timeout = arguments.duration('val_timeout', val_timeout)
        self._watchdog: Watchdog | None = None
        self._limit = self.timeout
        self._iteration = self._moves = 0

    def on_setup(self, run: Run) -> None:
        run.shared(StepProbe).hold(self)

    def on_ready(self, run: Run) -> None:
        name = run.ranks.share(f'hang_{time.strftime("%Y%m%d_%H%M%S")}_{uuid.uuid4().hex[:4]}')
        report = HangReport(run.work_dir / name, run.ranks.rank, run.ranks.size)

        def on_hang(progress: Progress, stacks: str) -> None:
            report.contribute(progress, stacks, lambda text: _conclude(run, report, progress, text))

        self._watchdog = Watchdog(on_hang, report.begun)
        self._iteration, self._limit = run.position.iter, self.timeout
        self.on_phase(run, run.phase)
        run.say(f'The job is ended if it stands still for '
                f'{arguments.describe_duration(self.timeout)}, or for '
                f'{arguments.describe_duration(self.val_timeout)} in validation.')

    def on_phase(self, run: Run, phase: str) -> None:
        if phase == 'validation' and not run.ranks.is_main:
            # Until the next step is over: this rank may wait in it for rank 0's metrics.
            self._limit = max(self.timeout, self.val_timeout)
        self._moves += 1
        if self._watchdog is not None:
            limit = {'paused': math.inf, 'validation': self.val_timeout}.get(phase, self._limit)
            self._watchdog.note(self._iteration, self._moves, limit, phase)

    def on_validation_batch(self, run: Run, more: bool) -> None:
        self.on_phase(run, 'validation')

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self._moves += 1 << 32  # ahead of any rank that is still validating

    def on_step_end(self, run: Run, step: Step) -> None:
        self._iteration, self._moves, self._limit = run.position.iter, 0, self.timeout
        self.on_phase(run, run.phase)

    def on_end(self, run: Run) -> None:
        self._limit = max(self.timeout, self.val_timeout)  # closing hooks often run a test

    def on_close(self, run: Run) -> None:
        if self._watchdog is not None:
            self._watchdog.close()
            self._watchdog = None


def _conclude(run: Run, report: HangReport, progress: Progress, verdict: str) -> None:
    """In the watching process, whose copy of the run dates from the start of training."""
    reason = f'no progress for {arguments.describe_duration(progress.timeout)}: {verdict}'
    run.logger.error("The job hangs, with %s. Each rank's stacks are in %s. Ending the job.",
                     reason, report.folder)
    supervisor = run.find(Supervisor)
    if supervisor is not None:
        fields = status.read(run.work_dir)
        outcome = {'requeued': False}
        # `mm-trainhooks run` starts the job again inside its allocation, which is quicker.
        if not os.environ.get('MM_TRAINHOOKS_RUN') and not fields.get('asked_to_stop'):
            outcome = supervisor.link.requeue(fields.get('checkpoint'),
                                              fields.get('launches_without_progress', 0))
        status.write(run.work_dir, {**fields, **outcome, 'state': 'failed',
                                    'iter': progress.iteration, 'reason': reason})
