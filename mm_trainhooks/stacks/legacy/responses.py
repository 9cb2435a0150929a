"""Passing over a step, and going without a score, on MMCV 1.x."""
from __future__ import annotations

import functools
import traceback
from typing import Any, Callable

from ...base.patching import Patches
from ...recovery.responses import NoOutputs, Responses, Scoring
from . import internals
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

    def guard_metrics(self, scoring: Scoring, patches: Patches) -> None:
        for hook in self._run.evaluators:
            if hasattr(hook, 'evaluate') and hasattr(hook, 'dataloader'):
                patches.wrap(hook, 'evaluate',
                             functools.partial(self._evaluate, hook.dataloader.dataset, scoring))
            internals.save_best_only_if_scored(hook, patches)

    def _evaluate(self, dataset: Any, scoring: Scoring, original: Callable[..., Any], *args: Any,
                  **kwargs: Any) -> Any:
        """Rank 0 alone scores the gathered results. None is no score."""
        name = f'{type(dataset).__name__}.evaluate'
        if not scoring.withholds(name):
            try:
                return original(*args, **kwargs)
            except Exception as error:
                # Outside the dataset it is the config: save_best names no score, for one.
                if not any(frame.f_locals.get('self') is dataset
                           for frame, _ in traceback.walk_tb(error.__traceback__)):
                    raise
                scoring.note(name, error)
        # The logger would print this as the number of the next training iteration.
        self._run.runner.log_buffer.output.pop('eval_iter_num', None)
        return None
