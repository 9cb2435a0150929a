"""MMCV's log buffer, whose latest values the next row of the log averages."""
from __future__ import annotations

import numbers
from typing import Any, Callable

from ...logs.scalars import as_number
from ...run.events import Listener, Step
from ...run.protocol import Run
from .parts import LoggerHook


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, numbers.Integral) else as_number(value)


class Smoothing(Listener):
    def __init__(self, run: Run) -> None:
        self._runner = run.runner
        self._loggers = [hook for hook in run.hooks if isinstance(hook, LoggerHook)]
        self._logged_already = False
        run.parts['log_buffer'] = self

    def state_dict(self) -> dict[str, Any]:
        buffer = self._runner.log_buffer
        window = max((hook.interval for hook in self._loggers), default=1)
        tails = {name: [list(map(_plain, history[name][-window:]))
                        for history in (buffer.val_history, buffer.n_history)]
                 for name in buffer.val_history}
        return {name: tail for name, tail in tails.items() if None not in tail[0] + tail[1]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        buffer = self._runner.log_buffer
        for name, (values, counts) in state.items():
            buffer.val_history[name], buffer.n_history[name] = values, counts

    def on_start(self, run: Run) -> None:
        # An evaluation amid an iteration first has the loggers log it. They did, before the stop.
        self._logged_already = getattr(run.state, 'pending_evaluation', None) is not None
        for hook in self._loggers if self._logged_already else ():
            run.patches.wrap(hook, 'after_train_iter', self._unless_logged_already)

    def _unless_logged_already(self, after_train_iter: Callable[[Any], None], runner: Any) -> None:
        if not self._logged_already:
            after_train_iter(runner)

    def on_validation_begin(self, run: Run) -> None:
        self._logged_already = False

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._logged_already = False
