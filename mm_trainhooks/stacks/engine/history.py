"""The message hub's scalar histories, at a cost for each step that doesn't grow with the run.

A stock buffer copies all of its values to add one.
"""
from __future__ import annotations

from typing import Any

import numpy as np
from mmengine.logging import HistoryBuffer

from ...run.events import Listener, Step
from ...run.protocol import Run
from . import internals

_STOCK_LENGTH = 1_000_000
# What np.append adds to an array without changing its dtype.
_FITS = {np.dtype(float): (float, int, bool), np.dtype(int): (int, bool), np.dtype(bool): (bool,)}


class _Room:
    """Spare entries behind a buffer's two arrays, which become views of the part in use."""

    def __init__(self, values: np.ndarray, counts: np.ndarray) -> None:
        self.end = len(values)
        self.size = self.end + max(self.end // 4, 1024)
        self.values = np.empty(self.size, values.dtype)
        self.counts = np.empty(self.size, counts.dtype)
        self.values[:self.end], self.counts[:self.end] = values, counts
        self.value_types = _FITS.get(values.dtype, ())
        self.count_types = _FITS.get(counts.dtype, ())
        self.in_use = values


class _RoomyBuffer(HistoryBuffer):
    """Holds the same values as a stock buffer, and is one when copied or pickled."""

    _room: _Room | None = None

    def update(self, log_val: int | float, count: int = 1) -> None:
        room, (values, counts) = self._room, self.data
        if room is None or room.end == room.size or room.in_use is not values:
            room = self._room = _Room(values, counts)
        if type(log_val) not in room.value_types or type(count) not in room.count_types:
            return super().update(log_val, count)
        try:
            room.values[room.end], room.counts[room.end] = log_val, count
        except OverflowError:
            return super().update(log_val, count)
        end = room.end = room.end + 1
        first = end - self.max_length if end > self.max_length else 0
        room.in_use = room.values[first:end]
        internals.set_history(self, room.in_use, room.counts[first:end])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return HistoryBuffer, (*self.data, self.max_length)


class FlatHistory(Listener):
    def __init__(self, runner: Any) -> None:
        self._hub = runner.message_hub

    def on_step_begin(self, run: Run, step: Step) -> None:
        # In place, because hooks may hold on to a buffer. New ones can appear at any time.
        for buffer in self._hub.log_scalars.values():
            if type(buffer) is HistoryBuffer:
                buffer.__class__ = _RoomyBuffer

    def on_close(self, run: Run) -> None:
        for buffer in self._hub.log_scalars.values():
            if type(buffer) is _RoomyBuffer:
                buffer.__dict__.pop('_room', None)
                buffer.__class__ = HistoryBuffer


def pack(history: HistoryBuffer) -> dict[str, Any]:
    values, counts = history.data
    return {'values': values, 'counts': counts, 'max_length': history.max_length}


def unpack(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    return HistoryBuffer(saved['values'], saved['counts'], saved.get('max_length', _STOCK_LENGTH))
