"""Skipping a step on MMCV 1.x."""
from __future__ import annotations

from ...recovery.responses import NoOutputs, Responses
from .parts import OptimizerHook


class LegacyResponses(Responses):
    def _leave_out_step(self) -> None:
        run, runner = self._run, self._run.runner
        outputs = NoOutputs()
        outputs.update(loss=outputs['loss'], num_samples=0)  # only `log_vars` would be logged
        self._replace(run.wrapped_model, 'train_step', lambda: outputs)
        # Some runners call the model itself, or a batch processor, from here.
        self._replace(runner, 'run_iter', lambda: setattr(runner, 'outputs', outputs))
        for hook in run.hooks:
            if isinstance(hook, OptimizerHook):
                self._replace(hook, 'after_train_iter')
