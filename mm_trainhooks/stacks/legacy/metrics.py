"""How MMCV 1.x calls its metrics: on rank 0, an EvalHook's `evaluate` calls its dataset's."""
from __future__ import annotations

import functools
import traceback
from typing import Any, Callable

from ...base.patching import Patches
from ...run.metrics import Metric, Metrics, Scores, Scoring
from . import internals


def name_of(hook: Any) -> str:
    return f'{type(hook.dataloader.dataset).__name__}.evaluate'


class LegacyMetrics(Metrics):
    @property
    def hooks(self) -> list[Any]:
        return [hook for hook in self._run.evaluators
                if hasattr(hook, 'evaluate') and hasattr(hook, 'dataloader')]

    def as_function(self, hook: Any) -> Metric:
        """What `EvalHook.evaluate` does before it logs."""
        dataset = hook.dataloader.dataset

        def compute(results: Any) -> Scores:
            return dataset.evaluate(results, logger=self._run.runner.logger, **hook.eval_kwargs)

        return Metric(name_of(hook), dataset, compute)

    def wrap_computation(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        for hook in self.hooks:
            patches.wrap(hook, 'evaluate', wrapper)
            internals.save_best_only_if_scored(hook, patches)

    def wrap_validation(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        for hook in self._run.evaluators:
            internals.wrap_evaluation(patches, hook, wrapper)
        if self._run.by_epoch:  # the 'val' of a workflow
            patches.wrap(self._run.runner, 'val', wrapper)

    def guard(self, scoring: Scoring, patches: Patches) -> None:
        for hook in self.hooks:
            patches.wrap(hook, 'evaluate', functools.partial(self._attempt, hook, scoring))
            internals.save_best_only_if_scored(hook, patches)

    def _attempt(self, hook: Any, scoring: Scoring, original: Callable[..., Any], *args: Any,
                 **kwargs: Any) -> Any:
        """Rank 0 alone scores the gathered results. None is no score."""
        if not scoring.withholds(name_of(hook)):
            try:
                return original(*args, **kwargs)
            except Exception as error:
                # Outside the dataset it is the config: save_best names no score, for one.
                if not any(frame.f_locals.get('self') is hook.dataloader.dataset
                           for frame, _ in traceback.walk_tb(error.__traceback__)):
                    raise
                scoring.note(name_of(hook), error)
        # The logger would print this as the number of the next training iteration.
        self._run.runner.log_buffer.output.pop('eval_iter_num', None)
        return None
