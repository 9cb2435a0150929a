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
        return NotImplemented if value is slice else (slice, (self._stand_in(value),))

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if not has_values(value):
                return id(value)
            try:
                value = value.numpy()
            except (TypeError, RuntimeError):  # on a device, in a graph, or of a short type
                return checksum(value)
        if isinstance(value, (np.ndarray, np.generic)):
            if value.dtype.hasobject:
                return value.tolist()
            self._total.write(value.tobytes())
            return None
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


def fingerprint(nest: Any, opens: Callable[[Any], bool]) -> Any:
    """`opens(value)` says which objects to look into. The others count by their identity."""
    for fast in (True, False):
        total = _Sum()
        try:
            _Walker(total, opens, fast).dump(nest)
        except (ValueError, RecursionError):
            continue
        return total.value
    return object()  # too deep to tell, so it counts as changed
