"""The parts of a step on MMEngine, all of which lie inside `train_step`."""
from __future__ import annotations

from typing import Any

from mmengine.model import BaseModel, MMDistributedDataParallel

from ...run.events import Step
from ...run.probe import StepProbe, scaler_of
from ...run.protocol import Run
from . import internals

_STOCK_STEPS = (BaseModel.train_step, MMDistributedDataParallel.train_step)


class EngineProbe(StepProbe):
    def _attach(self) -> None:
        run = self._run
        self._stock = getattr(type(run.wrapped_model), 'train_step', None) in _STOCK_STEPS
        self._tap(getattr(run.model, 'data_preprocessor', None), 'forward',
                  self._transfer_begins, self._transfer_ends)
        self._tap(run.model, 'parse_losses', self._parsing_begins, self._parsing_ends)
        for wrapper in internals.wrappers(run.runner.optim_wrapper):
            self._attach_to(wrapper)

    def _attach_to(self, wrapper: Any) -> None:
        optimizer, scaler = wrapper.optimizer, scaler_of(wrapper)
        self.clips_by_norm |= getattr(wrapper, 'grad_name', None) == 'grad_norm'

        def backward_begins(loss: Any = None, *args: Any, **kwargs: Any) -> bool:
            if not self._in_step:
                return False
            self.totals.append(loss)
            self._enter('backward')
            return True

        def backward_ends(_: Any) -> None:
            self._accumulated[optimizer] = scaler
            self._call_hooks('after_backward')
            self._leave_part()

        def update_begins(*args: Any, **kwargs: Any) -> Any:
            return self._in_step and self._update_begins(optimizer, scaler)

        def step_begins(*args: Any, **kwargs: Any) -> Any:
            if optimizer in self._allowed:
                return bool(update_begins())  # already unscaled: the scaler must see its step
            return update_begins()

        def step_ends(_: Any) -> None:
            self._allowed.pop(optimizer, None)
            self._leave_part()

        self._tap(wrapper, 'backward', backward_begins, backward_ends)
        self._tap(wrapper, 'step', step_begins, step_ends)
        # A custom train_step may call these two by itself.
        self._tap(scaler, 'unscale_', lambda *args, **kwargs: bool(update_begins()))
        self._tap(optimizer, 'step', lambda *args, **kwargs: update_begins(), step_ends)

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self._report_accumulated()
