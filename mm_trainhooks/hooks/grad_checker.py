from __future__ import annotations

import contextlib

import torch

from ..base import arguments
from ..checkpoints.debug_file import CrashRecorder
from ..gradients.gate import GradientGate
from ..gradients.naming import name_samples
from ..gradients.use import EVIDENCE, GradientError
from ..logs.scalars import ScalarLog
from ..run.events import Listener, Step
from ..run.probe import StepProbe
from ..run.protocol import Run
from ..stopping.failures import is_dead_worker


class GradChecker(Listener):
    """Stops non-finite values before they reach the weights, and names parameters that can't learn.

    Args:
        interval: Iterations between full reports. Non-finite values are caught in every step.
        on_nonfinite: ``'raise'``, ``'skip'`` the update on all ranks, or only ``'warn'``.
        detect_anomaly: Turn on autograd's anomaly mode, which is slow.
    """

    def __init__(self, interval: int = 50, on_nonfinite: str = 'raise',
                 detect_anomaly: bool = False) -> None:
        self.interval = arguments.whole_number('interval', interval)
        self.on_nonfinite = arguments.choice('on_nonfinite', on_nonfinite,
                                             ('raise', 'skip', 'warn'))
        self.detect_anomaly = arguments.flag('detect_anomaly', detect_anomaly)
        self._cleanup = contextlib.ExitStack()

    def on_setup(self, run: Run) -> None:
        run.shared(StepProbe).hold(self).calls_hook_points = True
        run.shared(CrashRecorder)
        run.shared(ScalarLog)
        gate = run.shared(GradientGate)
        gate.interval, gate.action, self._use = self.interval, self.on_nonfinite, gate.use

    def on_ready(self, run: Run) -> None:
        if self.detect_anomaly:
            self._cleanup.enter_context(torch.autograd.set_detect_anomaly(True))
            run.warn('GradChecker: anomaly mode is on. It is slow, and raises at the first NaN in '
                     'backward whatever on_nonfinite says, even one from an ordinary AMP overflow.')

    def on_step_end(self, run: Run, step: Step) -> None:
        self._use.end_step()
        if (step.position.iter + 1) % self.interval == 0:
            self._report(run)

    def on_end(self, run: Run) -> None:
        self._report(run)

    def _report(self, run: Run) -> None:
        self._use.report(least_steps=min(self.interval, EVIDENCE, run.max_iters))

    def on_error(self, run: Run, error: BaseException) -> None:
        if isinstance(error, GradientError):
            run.logger.error('GradChecker: %s', error)  # a traceback never reaches the log file
        elif (isinstance(error, Exception) and run.step is not None and run.phase != 'validation'
              and not is_dead_worker(error)):
            run.logger.error('GradChecker: %s in the phase %r on rank %d. Samples: %s.',
                             type(error).__name__, run.phase, run.ranks.rank,
                             name_samples(run.step))

    def on_close(self, run: Run) -> None:
        self._cleanup.close()
