"""How MMEngine calls its metrics: `process` on every rank, then `compute_metrics` on rank 0."""
from __future__ import annotations

import functools
from typing import Any, Callable

from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.hooks import LoggerHook

from ...base.attributes import fields_of
from ...base.patching import Patches
from ...run.metrics import Metric, Metrics, Scores, Scoring
from ...run.protocol import Run

_TIMES = ('val/time', 'val/data_time')


def name_of(metric: Any) -> str:
    prefix = getattr(metric, 'prefix', None)
    return type(metric).__name__ + (f' ({prefix})' if prefix else '')


class EngineMetrics(Metrics):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._guards: dict[int, _MetricGuard] = {}

    @property
    def evaluator(self) -> Any:
        return getattr(self._run.runner.val_loop, 'evaluator', None)

    @property
    def all(self) -> list[Any]:
        return list(getattr(self.evaluator, 'metrics', ()))

    def with_own_evaluate(self) -> Any:
        """Returns the evaluator or a metric whose `evaluate` is not MMEngine's, if there is one."""
        pairs = [(self.evaluator, Evaluator), *((metric, BaseMetric) for metric in self.all)]
        return next((each for each, stock in pairs
                     if getattr(type(each), 'evaluate', None) is not stock.evaluate
                     or 'evaluate' in fields_of(each)), None)

    def as_function(self, metric: Any) -> Metric:
        """What `BaseMetric.evaluate` does on rank 0, between its collectives."""
        guard = self._guards.get(id(metric))
        compute_metrics = guard.compute_metrics if guard else metric.compute_metrics

        def compute(results: list[Any]) -> Scores:
            patches = Patches()
            if not metric.results:  # some metrics read this in place of their argument
                patches.set(metric, 'results', list(results))
            try:
                scores = compute_metrics(results)
            finally:
                patches.undo()
            return {f'{metric.prefix}/{key}': value
                    for key, value in scores.items()} if metric.prefix else scores

        return Metric(name_of(metric), metric, compute)

    def has_failed(self, metric: Any) -> bool:
        """Whether a guard has given up on the metric in this validation. Every rank must call."""
        return id(metric) in self._guards and self._guards[id(metric)].failed_anywhere()

    def wrap_computation(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        for metric in self.all:
            patches.wrap(metric, 'compute_metrics',
                         lambda *args, **kwargs: wrapper(*args, **kwargs) or {})

    def wrap_validation(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        if self._run.runner.val_loop is not None:
            patches.wrap(self._run.runner.val_loop, 'run',
                         lambda *args, **kwargs: wrapper(*args, **kwargs) or {})

    def guard(self, scoring: Scoring, patches: Patches) -> None:
        guards = {id(metric): _MetricGuard(self._run, metric, scoring, patches)
                  for metric in self.all}
        patches.set(self, '_guards', guards)
        self.do_without_scores(patches, lambda: any(guard.failed for guard in guards.values()))

    def do_without_scores(self, patches: Patches, some_are_missing: Callable[[], bool]) -> None:
        """`save_best`, early stopping and ReduceOnPlateau each raise for a missing score."""
        run = self._run

        def after_val_epoch(hook: Any, original: Callable[..., None], *args: Any,
                            **kwargs: Any) -> None:
            if not some_are_missing():
                original(*args, **kwargs)
                return
            # LoggerHook would show the scores of the validation before as those of this one.
            scalars = run.runner.message_hub.log_scalars
            current = {*_TIMES, *(f'val/{key}' for key in kwargs.get('metrics') or ())}
            stale = {key: scalars.pop(key) for key in list(scalars) if key.startswith('val/')
                     and key not in current and isinstance(hook, LoggerHook)}
            try:
                original(*args, **kwargs)
            except (KeyError, RuntimeError) as error:
                run.warn(f'{type(hook).__name__} skips this validation: {error!r}')
            finally:
                scalars.update(stale)

        for hook in run.hooks:
            patches.wrap(hook, 'after_val_epoch', functools.partial(after_val_epoch, hook))


class _MetricGuard:
    """`evaluate` holds collectives, so only the parts between them are guarded."""

    def __init__(self, run: Any, metric: Any, scoring: Scoring, patches: Patches) -> None:
        self._ranks, self._metric, self._scoring = run.ranks, metric, scoring
        self._name = name_of(metric)
        self.compute_metrics: Any = getattr(metric, 'compute_metrics', None)  # without the guard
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
        if not self.failed_anywhere():  # a score of some ranks' samples would pass for a whole one
            evaluate = functools.partial(original, *args, **kwargs)
            scores = self._attempt(evaluate) if self._ranks.size == 1 else evaluate()
        if not self.failed_anywhere():
            return scores
        getattr(self._metric, 'results', []).clear()
        return {}

    def failed_anywhere(self) -> bool:
        self.failed = any(self._ranks.all_gather(self.failed))
        return self.failed
