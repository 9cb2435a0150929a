"""The part of `mm-trainhooks verify` inside a launch: records some steps, and stops on cue."""
from __future__ import annotations

from pathlib import Path

from ...run.events import Step
from ...run.protocol import Run
from ...stopping.requests import Request
from ...stopping.supervisor import Supervisor
from ..trial import Trial
from .step_trace import StepTrace


class Verifier(Trial):
    def on_setup(self, run: Run) -> None:
        super().on_setup(run)
        # Tracing would break up torch.compile's graphs, and so verify another model.
        run.listen(StepTrace(Path(self.plan.folder), follow_calls=not self.facts['compiled']))

    def on_ready(self, run: Run) -> None:
        self._iterations = min(self.plan.details['iterations'], run.max_iters)
        self.report(run, iterations=self._iterations, had_hook=self.facts['had_hook'],
                    exact=run.batches.seeds is not None)

    def on_step_end(self, run: Run, step: Step) -> None:
        if self.plan.details['interrupt'] and run.position.iter == self._iterations // 2:
            run.shared(Supervisor).requests.add(Request.PAUSE, 'mm-trainhooks verify')

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        # On MMCV 1.x a validation has its safe point inside a step that is not yet recorded.
        # Going on to the next update makes sure that the resumed optimizer has stepped.
        if run.position.iter >= self._iterations and run.step is None and not run.gradients_pending:
            self.leave(run)
