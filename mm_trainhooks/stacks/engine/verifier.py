"""How `verify` brings a validation about on MMEngine."""
from __future__ import annotations

import math

from torch.utils.data import DataLoader

from ...run.events import Step
from ...run.metrics import Metrics
from ...trials.verify.verifier import Verifier, or_else
from .run import EngineRun


class EngineVerifier(Verifier):
    def can_validate(self, run: EngineRun) -> bool:
        return isinstance(run.val_loaders[0], DataLoader)  # or it could not be cut short

    def steer_validation(self, run: EngineRun) -> None:
        run.shared(Metrics).wrap_computation(run.patches, or_else(None, run))
        self._tell_loop(run)

    def on_step_end(self, run: EngineRun, step: Step) -> None:  # type: ignore[override]
        super().on_step_end(run, step)
        self._tell_loop(run)

    def _tell_loop(self, run: EngineRun) -> None:
        due, loop = self.validation_due(run), run.loop
        if due is not None:
            loop.val_begin, loop.val_interval = 0 if due else math.inf, 1
            loop.dynamic_intervals = [1] * len(loop.dynamic_milestones)
