"""MMCV's log buffer, whose latest values the next row of the log averages."""
from __future__ import annotations

import numbers
from typing import Any, Callable

from ...base.patching import Patches
from ...checkpoints.rank_state import Attributes
from ...logs.scalars import as_number
from ...run.events import Listener, Step
from ...run.protocol import Run
from . import internals
from .parts import LoggerHook


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, numbers.Integral) else as_number(value)


class Smoothing(Listener):
    def __init__(self, run: Run) -> None:
        self._runner = run.runner
        self._loggers = [hook for hook in run.hooks if isinstance(hook, LoggerHook)]
        self._logged_already = False
        # The runner's counters during `after_train_iter`, in which stock checkpoints are saved.
        self.unlogged: list[int] | None = None
        run.parts['log_buffer'] = self
        run.parts['unlogged'] = Attributes(self, 'unlogged')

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

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self.unlogged = [self._runner.iter, self._runner.epoch, self._runner.inner_iter]

    def on_step_end(self, run: Run, step: Step) -> None:
        self.unlogged = None

    def log_late(self, run: Run, hooks: list[Any]) -> None:
        """Have `hooks` write the row of the iteration resumed from, if it was due."""
        runner, buffer, counters = self._runner, self._runner.log_buffer, self.unlogged
        if not counters or counters[0] + 1 != run.position.iter or not buffer.val_history:
            return  # the iterations were renumbered, or the loggers had emptied the buffer
        before, patches = (runner.iter, runner.epoch, runner.inner_iter), Patches()
        totals = [(hook, hook.time_sec_tot) for hook in hooks if hasattr(hook, 'time_sec_tot')]
        patches.set(runner, 'mode', 'train')
        patches.set(runner, 'data_loader', run.loader)
        internals.set_counters(runner, *counters)
        try:
            for hook in self._loggers:  # all, since one that is due makes those after it log
                if hook not in hooks:
                    patches.set(hook, 'log', lambda runner: None)
                if hasattr(hook, 'time_sec_tot'):  # for the time left, which would divide by 0
                    patches.set(hook, 'start_iter', runner.iter + 1 - hook.interval)
                # The timer had yet to see this step, and a row without a time is a validation's.
                for name in ('data_time', 'time'):
                    buffer.output.setdefault(name, 0.0)
                LoggerHook.after_train_iter(hook, runner)
        finally:
            patches.undo()
            buffer.clear_output()
            for hook, seconds in totals:
                hook.time_sec_tot = seconds
            internals.set_counters(runner, *before)

    def on_validation_begin(self, run: Run) -> None:
        self._logged_already = False

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._logged_already = False
