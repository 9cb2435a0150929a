"""Compares and stores long nests, such as a list of all losses, faster than item by item."""
from __future__ import annotations

import contextlib
import pickle
import types
import zlib
from collections import deque
from typing import Any, Callable, Sequence

import numpy as np
import torch

from ...base import attributes, generators
from ...base.contents import checksum, digest, has_values

LONG = 2000  # items
_WIDEST = 64  # fields of a record, or values of a tensor, in a column


def columns(items: Sequence[Any]) -> Any:
    """Items that are alike within each type, as a few arrays. None if they are not."""
    first = items[0]
    kind, kinds = type(first), list(dict.fromkeys(map(type, items)))
    if len(kinds) > 1:  # as where a step had no loss
        parts = [each is not str and columns([item for item in items if type(item) is each])
                 for each in kinds]
        return ('mixed', parts, np.array([kinds.index(type(item)) for item in items], np.uint8)
                ) if all(parts) and len(kinds) <= _WIDEST else None
    with contextlib.suppress(OverflowError, RuntimeError, ValueError), torch.no_grad():
        if kind is str or first is None:
            return 'texts', list(items)
        if kind in (bool, int, float):
            return 'numbers', np.array(items, kind)
        if issubclass(kind, np.number) and first.dtype.kind in 'iuf':
            return 'scalars', np.array(items)
        if kind is torch.Tensor and first.numel() <= _WIDEST and not first.is_sparse and (
                len({each.dtype for each in items}) == 1):
            return 'tensors', torch.stack(list(items))  # raises over other shapes or devices
        if kind is np.ndarray and first.size <= _WIDEST and first.dtype.kind in 'biuf' and (
                len({each.dtype for each in items}) == 1):
            return 'arrays', np.stack(items)
    if kind in (dict, list, tuple) and 0 < len(first) <= _WIDEST and len(
            set(map(tuple if kind is dict else len, items))) == 1:
        keys = list(first) if kind is dict else list(range(len(first)))
        parts = [columns([each[key] for each in items]) for key in keys]
        if all(parts) and {str, int}.issuperset(map(type, keys)):
            return kind.__name__, parts, keys
    return None


def rows(stored: Any) -> list[Any]:
    """The items that `columns` was given."""
    kind, values = stored[:2]
    if kind in ('dict', 'list', 'tuple'):
        return [dict(zip(stored[2], row)) if kind == 'dict' else list(row) if kind == 'list'
                else row for row in zip(*map(rows, values))]
    if kind == 'mixed':
        parts = [iter(rows(part)) for part in values]
        return [next(parts[number]) for number in stored[2].tolist()]
    if kind == 'arrays':
        return list(map(np.array, values))
    if kind == 'tensors':
        return [each.clone() for each in values.unbind()]
    return values.tolist() if kind == 'numbers' else list(values)


class _Walker(pickle.Pickler):
    """The pickler walks built-in values in C and asks about the rest. Its output is only summed."""

    def __init__(self, name_of: Callable[[Any], str | None], fast: bool) -> None:
        super().__init__(types.SimpleNamespace(write=self._add), 4)
        self.fast = fast  # without a memo, and so only for a nest without cycles
        self.total, self._name_of = 0, name_of
        self._seen: dict[int, Any] = {}

    def _add(self, data: Any) -> None:
        self.total = zlib.crc32(data, self.total)

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is slice else (slice, (self._describe(value),))

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._name_of(value) or (has_values(value) and checksum(value))
        if issubclass(kind, (np.ndarray, np.generic)):
            return value.tolist() if value.dtype.hasobject else checksum(np.asarray(value))
        if kind in attributes.PYTHON_ARRAYS:
            return bytes(value)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if issubclass(kind, (dict, list, tuple, deque, set, frozenset)):
            return list(dict.items(value) if issubclass(kind, dict) else value)
        if issubclass(kind, generators.KINDS) and generators.is_private(value):
            return digest(value)
        return self._name_of(value) or (kind.__name__, attributes.fields_of(value))


def fingerprint(items: Sequence[Any], name_of: Callable[[Any], str | None]) -> Any:
    """The same in each launch. An object for which `name_of` has a name is not looked into."""
    if len(items) > LONG and type(items[0]) in (torch.Tensor, np.ndarray) and not name_of(items[0]):
        items = columns(items) or items
    for fast in (True, False):
        walker = _Walker(name_of, fast)
        with contextlib.suppress(ValueError, RecursionError):
            walker.dump(items)
            return walker.total
    return object()  # too deep to tell, so it counts as changed
