"""How `verify` brings a validation about on MMCV 1.x."""
from __future__ import annotations

import time
from typing import Any, Callable

from ...run.metrics import Metrics
from ...trials.verify.verifier import Verifier, or_else
from . import internals
from .run import LegacyRun

_PAUSE_BETWEEN_EPOCHS = 2


class LegacyVerifier(Verifier):
    def can_validate(self, run: LegacyRun) -> bool:
        return bool(run.evaluators)

    def steer_validation(self, run: LegacyRun) -> None:
        def should_evaluate(as_configured: Callable[[Any], bool], runner: Any) -> bool:
            due = self.validation_due(run)
            return as_configured(runner) if due is None else due

        for hook in run.evaluators:
            internals.wrap_evaluation_schedule(run.patches, hook, should_evaluate)
            run.patches.set(hook, 'save_best', None)
        run.shared(Metrics).wrap_computation(run.patches, or_else(None, run))

    def on_ready(self, run: LegacyRun) -> None:
        def sleep(original: Callable[[float], None], seconds: float) -> None:
            if seconds == _PAUSE_BETWEEN_EPOCHS:  # the runners' guard against workers' deadlocks
                self.unless_empty(original, seconds)
            else:
                original(seconds)

        run.patches.wrap(time, 'sleep', sleep)
