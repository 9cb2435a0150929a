"""Scalars on MMEngine: the message hub for its log line, the visualizer for its back ends."""
from __future__ import annotations

from typing import Any, Mapping

from mmengine.hooks import LoggerHook

from ...logs.scalars import ScalarLog


class EngineScalarLog(ScalarLog):
    def __init__(self, run: Any) -> None:
        super().__init__(run, [hook.interval for hook in run.hooks if isinstance(hook, LoggerHook)])
        self._runner = run.runner

    def record(self, name: str, value: float) -> None:
        self._runner.message_hub.update_scalar(f'train/{name}', value)

    def record_seldom(self, name: str, value: float) -> None:
        # The log averages the history of any name with `loss`, `time` or `grad_norm` in it.
        self._runner.message_hub.log_scalars.pop(f'train/{name}', None)
        self.record(name, value)

    def latest(self, name: str) -> float | None:
        history = self._runner.message_hub.log_scalars.get(f'train/{name}')
        return None if history is None else history.current()

    def logged(self, outputs: Any) -> Mapping[str, Any]:
        return outputs if isinstance(outputs, Mapping) else {}

    def correct(self, outputs: Any, name: str, value: float) -> None:
        outputs[name] = value

    def write(self, scalars: dict[str, float], iteration: int) -> None:
        if self._run.ranks.is_main:
            self._runner.visualizer.add_scalars(scalars, step=iteration)
