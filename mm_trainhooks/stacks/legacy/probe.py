"""The parts of a step on MMCV 1.x, where backward and the update belong to a hook."""
from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from ...run.events import Step
from ...run.probe import StepProbe, scaler_of
from ...run.protocol import Run
from .forward import calls_train_step
from .parts import OptimizerHook


class LegacyProbe(StepProbe):
    _scaler: Any = None  # of the optimizer hook that is running
    _outer_phase = 'hooks'  # what an update interrupted

    def _attach(self) -> None:
        run = self._run
        hooks = [hook for hook in run.hooks if isinstance(hook, OptimizerHook)]
        self._stock = bool(hooks) and hasattr(run.model, '_parse_losses')
        entry = 'train_step' if calls_train_step(run.runner) else 'forward'
        self._tap(run.model, entry, self._train_step_begins, lambda _: self._enter('step'))
        if run.wrapped_model is not run.model:
            self._tap(run.wrapped_model, entry, self._transfer_begins)
        self._tap(run.model, '_parse_losses', self._parsing_begins, self._parsing_ends)
        for hook in hooks:
            self._attach_to(hook)
        for optimizer in run.optimizers:
            self._attach_to_optimizer(optimizer)

    def _train_step_begins(self, batch: Any = None, *args: Any, **kwargs: Any) -> bool:
        if not self._in_step:
            return False
        self._transfer_ends(batch)
        return True

    def on_step_outputs(self, run: Run, step: Step) -> None:
        if isinstance(step.outputs, dict) and 'loss' in step.outputs:
            self.totals.append(step.outputs['loss'])

    def _attach_to(self, hook: Any) -> None:
        run, scaler = self._run, scaler_of(hook)
        self.clips_by_norm |= getattr(hook, 'grad_clip', None) is not None

        def begins(*args: Any, **kwargs: Any) -> bool:
            if run.step is None or run.phase != 'hooks':
                return False
            self._scaler = scaler
            self._enter('backward')
            return True

        def ends(_: Any) -> None:
            if run.phase == 'backward':
                self._accumulated = dict.fromkeys(run.optimizers, scaler)
                self._call_hooks('after_backward')
                self._report_accumulated()
            self._scaler = None
            self._enter('hooks')

        def update_begins(*args: Any, **kwargs: Any) -> None:
            if self._in_step:
                for optimizer in run.optimizers:
                    self._update_begins(optimizer, scaler)

        self._tap(hook, 'after_train_iter', begins, ends)
        self._tap(hook, 'clip_grads', update_begins)
        self._tap(scaler, 'unscale_', update_begins)

    def _attach_to_optimizer(self, optimizer: Optimizer) -> None:
        run = self._run

        def begins(*args: Any, **kwargs: Any) -> Any:
            # A hook of any class may be the one that steps.
            if not self._in_step and (run.step is None or run.phase != 'hooks' or self._in_hooks):
                return False
            self._outer_phase = {'hooks': 'hooks', 'backward': 'optimizer',
                                 'optimizer': 'optimizer'}.get(run.phase, 'step')
            return self._update_begins(optimizer, self._scaler)

        def ends(_: Any) -> None:
            self._allowed.pop(optimizer, None)
            self._enter(self._outer_phase)

        self._tap(optimizer, 'step', begins, ends)

    def _update_begins(self, optimizer: Optimizer, scaler: Any) -> Any:
        if self._run.phase != 'optimizer':  # the first sign that `loss.backward()` is over
            self._call_hooks('after_backward')
        return super()._update_begins(optimizer, scaler)
