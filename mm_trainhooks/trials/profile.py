"""The part of `mm-trainhooks profile CONFIG` inside a launch. Nothing is saved."""
from __future__ import annotations

from ..run.probe import StepProbe
from ..run.protocol import Run
from ..timing.clock import PhaseClock
from ..timing.profiler.step_session import SURVEY_PROFILED_STEPS, snapshot, timed_steps
from ..timing.recorder import Recorder
from .trial import Trial

_WARMUP_STEPS = 3
# Workers fill their queue during a slow first step. One that is 15% too slow takes 7 steps to use
# up each batch of that lead, and until then nothing waits for it.
_STEPS_FOR_A_QUEUED_BATCH = 7


class ProfileTrial(Trial):
    def on_setup(self, run: Run) -> None:
        super().on_setup(run)
        queued = run.loader.num_workers * (run.loader.prefetch_factor or 0)
        spare = run.max_iters - timed_steps(run) - 1 - SURVEY_PROFILED_STEPS
        warmup = max(_WARMUP_STEPS, min(_STEPS_FOR_A_QUEUED_BATCH * queued, spare))
        run.shared(StepProbe).calls_hook_points |= self.facts['probed']
        run.shared(PhaseClock).warmup = warmup
        run.shared(Recorder)
        self._session = snapshot(run, warmup)

    def on_ready(self, run: Run) -> None:
        self.report(run, started=True)

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        if self._session.profiled:
            self._session.conclude()
            self.leave(run)
