"""Tells whether a long nest has changed, in less time than a walk in Python takes."""
from __future__ import annotations

import pickle
import zlib
from collections import deque
from typing import Any, Callable

import numpy as np
import torch

from ...base import attributes, generators
from ...base.contents import checksum, digest, has_values

_ARRAYS = (torch.Tensor, np.ndarray)


class _Sum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Walker(pickle.Pickler):
    """The pickler walks built-in values in C and asks about the rest. Its output is only summed."""

    def __init__(self, total: _Sum, opens: Callable[[Any], bool], fast: bool) -> None:
        super().__init__(total, 4)
        self.fast = fast  # without a memo, and so only for a nest without cycles
        self._total, self._opens = total, opens
        self._seen: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is slice else (slice, (self.stand_in(value),))

    def stand_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            try:
                value = value.numpy()
            except (TypeError, ValueError, RuntimeError):  # as on a device, or in a graph
                return checksum(value) if has_values(value) else id(value)
        if isinstance(value, (np.ndarray, np.generic)):
            if value.dtype.hasobject:
                return value.tolist()
            self._total.write(value.tobytes())
            return None
        if isinstance(value, attributes.PYTHON_ARRAYS):
            return bytes(value)
        if id(value) in self._seen:
            return id(value)
        self._seen[id(value)] = value
        if isinstance(value, dict):
            return list(dict.items(value))
        if isinstance(value, (list, tuple, deque, set, frozenset)):
            return list(value)
        if isinstance(value, generators.KINDS) and generators.is_private(value):
            return digest(value)
        return id(value), attributes.fields_of(value) if self._opens(value) else None


def fingerprint(nest: tuple[Any, ...], opens: Callable[[Any], bool]) -> Any:
    """`opens(value)` says which objects to look into. The others count by their identity."""
    for fast in (True, False):
        total = _Sum()
        walker = _Walker(total, opens, fast)
        try:
            # For each value that it has to ask about, the pickler takes longer than this.
            walker.dump([walker.stand_in(item) if type(item) in _ARRAYS else item for item in nest]
                        if type(nest[-1]) in _ARRAYS else nest)
        except (ValueError, RecursionError):
            continue
        return total.value
    return object()  # too deep to tell, so it counts as changed
