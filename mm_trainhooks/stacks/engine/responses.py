"""Passing over a step, and going without a score, on MMEngine."""
from __future__ import annotations

import functools
from typing import Any, Callable

from ...base.patching import Patches
from ...recovery.responses import NoOutputs, Responses, Scoring
from . import internals


class EngineResponses(Responses):
    def _leave_out_step(self) -> None:
        self._replace(self._run.wrapped_model, 'train_step', self._count_without_training)

    def _count_without_training(self) -> NoOutputs:
        for wrapper in internals.wrappers(self._run.runner.optim_wrapper):
            count = internals.backward_count(wrapper)
            count.load_state_dict({name: value + 1 for name, value in count.state_dict().items()})
        return NoOutputs()

    def guard_metrics(self, scoring: Scoring, patches: Patches) -> None:
        run = self._run
        evaluator = getattr(run.runner.val_loop, 'evaluator', None)
        guards = [_MetricGuard(run, metric, scoring, patches)
                  for metric in getattr(evaluator, 'metrics', ())]

        def after_val_epoch(hook: Any, original: Callable[..., None], *args: Any,
                            **kwargs: Any) -> None:
            # save_best, early stopping and ReduceOnPlateau each raise for a score that is missing.
            try:
                original(*args, **kwargs)
            except (KeyError, RuntimeError) as error:
                if not any(guard.failed for guard in guards):
                    raise
                run.warn(f'{type(hook).__name__} does without this validation: {error!r}')

        for hook in run.hooks:
            patches.wrap(hook, 'after_val_epoch', functools.partial(after_val_epoch, hook))


class _MetricGuard:
    """`evaluate` holds collectives, so only the parts between them are guarded."""

    def __init__(self, run: Any, metric: Any, scoring: Scoring, patches: Patches) -> None:
        self._ranks, self._metric, self._scoring = run.ranks, metric, scoring
        prefix = getattr(metric, 'prefix', None)
        self._name = type(metric).__name__ + (f' ({prefix})' if prefix else '')
        self.failed = scoring.withholds(self._name)
        for name, wrapper in (('process', self._attempt), ('compute_metrics', self._attempt),
                              ('evaluate', self._evaluate)):
            if hasattr(metric, name):
                patches.wrap(metric, name, wrapper)

    def _attempt(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.failed:
            try:
                return original(*args, **kwargs)
            except Exception as error:
                self.failed = True
                self._scoring.note(self._name, error)
        return {}

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scores = {}
        if not self._failed_anywhere():  # a score of some ranks' samples would pass for a whole one
            evaluate = functools.partial(original, *args, **kwargs)
            scores = self._attempt(evaluate) if self._ranks.size == 1 else evaluate()
        if not self._failed_anywhere():
            return scores
        getattr(self._metric, 'results', []).clear()
        return {}

    def _failed_anywhere(self) -> bool:
        self.failed = any(self._ranks.all_gather(self.failed))
        return self.failed
