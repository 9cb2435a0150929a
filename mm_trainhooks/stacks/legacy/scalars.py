"""Scalars on MMCV 1.x: the log buffer for its log line, logger hooks for its back ends."""
from __future__ import annotations

import inspect
from typing import Any, Mapping

from ...base.patching import Patches
from ...logs.scalars import ScalarLog
from .parts import LoggerHook, WandbLoggerHook


def _takes_tags(hook: LoggerHook) -> bool:
    """Others, such as TextLoggerHook, read the log buffer, and would repeat their own line."""
    methods = (inspect.unwrap(vars(kind)['log'])
               for kind in type(hook).__mro__ if 'log' in vars(kind))
    return any('get_loggable_tags' in method.__code__.co_names
               for method in methods if inspect.isfunction(method))


class LegacyScalarLog(ScalarLog):
    epoch_tag = 'train/{}_epoch'  # the logger hooks have `train/loss` for their running mean

    def __init__(self, run: Any) -> None:
        loggers = [hook for hook in run.hooks if isinstance(hook, LoggerHook)]
        super().__init__(run, [hook.interval for hook in loggers])
        self._runner = run.runner
        self._back_ends = list(filter(_takes_tags, loggers)) if run.ranks.is_main else []

    def record(self, name: str, value: float) -> None:
        self._runner.log_buffer.update({name: value})

    def record_seldom(self, name: str, value: float) -> None:
        buffer = self._runner.log_buffer
        buffer.val_history[name], buffer.n_history[name] = [value], [1]

    def latest(self, name: str) -> float | None:
        history = self._runner.log_buffer.val_history.get(name)
        return history[-1] if history and isinstance(history[-1], float) else None

    def logged(self, outputs: Any) -> Mapping[str, Any]:
        return outputs.get('log_vars') or {}

    def correct(self, outputs: Any, name: str, value: float) -> None:
        outputs['log_vars'][name] = self._runner.log_buffer.val_history[name][-1] = value

    def write(self, scalars: dict[str, float], iteration: int) -> None:
        # A logger hook has no other way in than `log`, which asks itself for tags and a step.
        for hook in self._back_ends:
            patches = Patches()
            patches.set(hook, 'get_loggable_tags', lambda *args, **kwargs: dict(scalars))
            patches.set(hook, 'get_iter', lambda *args, **kwargs: iteration)
            if isinstance(hook, WandbLoggerHook) and getattr(hook, 'with_step', True):
                patches.set(hook, 'commit', False)  # or W&B drops what else comes for this step
            try:
                hook.log(self._runner)
            finally:
                patches.undo()
