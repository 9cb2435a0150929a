"""The step probe in a replay, where no loop tells it about steps."""
from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch.optim import Optimizer

from ...base.patching import Patches
from ...checkpoints.weights import nonfinite
from ...run.events import Step
from ...run.probe import GradientWatcher, StepProbe
from ...run.protocol import Run
from ...run.taps import tap


class ReplayProbe(GradientWatcher):
    """Calls users' hook points, and looks at the gradients where GradChecker did."""

    def __init__(self, run: Run) -> None:
        self.bad_gradients: list[str] = []  # of the last step
        self._run = run
        self._probe = run.shared(StepProbe).hold(self)
        self._probe.calls_hook_points = True
        self._probe.watchers.append(self)

    @contextlib.contextmanager
    def step(self, batch: Any) -> Iterator[None]:
        run, patches = self._run, Patches()
        step = run.step = Step(run.position, batch)
        self.bad_gradients = []
        run.enter_phase('hooks')
        self._probe.on_step_begin(run, step)

        def train_step_ends(outputs: Any) -> None:
            step.outputs = outputs
            run.enter_phase('hooks')
            self._probe.on_step_outputs(run, step)

        tap(patches, run.wrapped_model, 'train_step',
            lambda *args, **kwargs: run.enter_phase('step'), train_step_ends)
        try:
            yield
        finally:
            patches.undo()
            self._probe.on_step_end(run, step)
            run.step = None

    def allows_update(self, optimizer: Optimizer, scaler: Any) -> bool:
        self.on_accumulated(optimizer, scaler)
        return True

    def on_accumulated(self, optimizer: Optimizer, scaler: Any) -> None:
        self.bad_gradients = self.bad_gradients or nonfinite(
            {name: parameter.grad for name, parameter in self._run.model.named_parameters()})
