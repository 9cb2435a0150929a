"""Tells quickly that a record is still as it was unpickled, which is the usual case.

Pickling it again would tell too, but takes several times as long.
"""
from __future__ import annotations

import operator
from typing import Any, Container

import numpy as np

from .holders import EDITABLE, is_constant, other_holders

_HELD_BY_A_SNAPSHOT = 2  # as a part, and as an item


class Snapshot:
    _parts: list[Any]  # the record, and each dict, list and array in it
    _items: list[Any]  # all that those held, which is compared by identity
    _facts: list[Any]  # their lengths, and the contents of the arrays

    @classmethod
    def of(cls, record: Any, pinned: Container[int]) -> Snapshot | None:
        """Returns None unless the record consists of dicts, lists, plain arrays and constants."""
        self = cls()
        self._parts, self._items, self._facts = [record], [record], []
        parts, items = self._parts, self._items
        for part in parts:
            kind, known = type(part), len(items)
            if kind not in (dict, list) and not (
                    kind is np.ndarray and type(part.base) is bytearray):
                return None
            _describe(part, items, self._facts)
            parts += [item for item in items[known:] if EDITABLE[type(item)]
                      and id(item) not in pinned and not is_constant(item)]
        return self

    def is_unchanged(self) -> bool:
        items = self._parts[:1]
        facts: list[Any] = []
        for part in self._parts:
            _describe(part, items, facts)
        return facts == self._facts and all(map(operator.is_, items, self._items))

    def is_held(self) -> bool:
        """Whether anything holds a part but its parent, or the record but its lender."""
        return max(other_holders(self._parts)) > _HELD_BY_A_SNAPSHOT


def _describe(part: Any, items: list[Any], facts: list[Any]) -> None:
    if type(part) is np.ndarray:
        facts += part.shape, part.dtype, part.tobytes()
        return
    facts.append(len(part))
    items += part
    if type(part) is dict:
        items += part.values()
