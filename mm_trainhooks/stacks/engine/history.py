"""The message hub's scalar histories, as a checkpoint keeps them."""
from __future__ import annotations

from typing import Any

from mmengine.logging import HistoryBuffer

from ...run import Listener

# Enough for hooks that average over a window of their own.
_LEAST_KEPT = 2000


class FlatHistory(Listener):
    def __init__(self, runner: Any) -> None:
        self._runner = runner


def longest_window(runner: Any) -> int | None:
    """How many of the latest values logging can still ask for. None stands for all."""
    processor = runner.log_processor
    windows = [processor.window_size, _LEAST_KEPT]
    for statistic in processor.custom_cfg or ():
        window = statistic.get('window_size')
        if window == 'global' or (window is None and statistic.get('method_name') != 'current'):
            return None
        windows.append(len(runner.train_dataloader) if window == 'epoch' else window or 0)
    return max(windows)


def pack(history: HistoryBuffer, window: int | None) -> dict[str, Any]:
    values, counts = history.data
    first = -window if window else 0
    return {'values': values[first:], 'counts': counts[first:]}


def unpack(saved: Any) -> Any:
    return HistoryBuffer(saved['values'], saved['counts']) if isinstance(saved, dict) else saved
