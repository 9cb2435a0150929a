"""Tells from reference counts whether anything else holds a record, or a part of one.

Whoever holds it may edit it, or expects to see an edit. So it must stay the object that it is.
"""
from __future__ import annotations

import datetime
import enum
import gc
import sys
import types
from pathlib import PurePath
from typing import Any, Dict, Iterable

import numpy as np

_CONSTANTS = (str, bytes, int, float, complex, type(None), range, frozenset, np.number, np.bool_,
              np.datetime64, np.dtype, PurePath, enum.Enum, datetime.date, datetime.timedelta, type,
              types.FunctionType, types.BuiltinFunctionType)


class _Editable(Dict[type, bool]):
    def __missing__(self, kind: type) -> bool:
        self[kind] = not issubclass(kind, _CONSTANTS)
        return self[kind]


EDITABLE = _Editable()  # by type; a tuple counts, since it may hold a list
# What the counts are with one holder. They depend on the version of Python.
_IN_ONE_TABLE = next(map(sys.getrefcount, [[]]))
_IN_ONE_RECORD = _IN_ONE_TABLE + 1  # `held_parts` has it in a list too
_VIEW = np.empty(1)[:]
_UNDER_ONE_VIEW = sys.getrefcount(_VIEW.base)


def other_holders(records: Iterable[Any]) -> list[int]:
    """For each record of a list, or value of a dict, counts the holders besides that container."""
    return [count - _IN_ONE_TABLE for count in map(sys.getrefcount, records)]


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else not EDITABLE[type(value)]


def held_parts(records: list[Any]) -> list[Any]:
    """Returns the outermost parts that can be edited, and that are not one record's alone."""
    held = list(filter(_is_open, records))
    level = records
    while level:
        parts = [part for part in gc.get_referents(*level) if EDITABLE[type(part)]]
        level = []
        for part, count in zip(parts, list(map(sys.getrefcount, parts))):
            if count <= _IN_ONE_RECORD and not _is_open(part):
                level.append(part)
            elif not is_constant(part):
                held.append(part)
    return held


def _is_open(value: Any) -> bool:
    """Whether it is an array whose contents may be reached without it."""
    if type(value) is not np.ndarray:
        return type(value) is np.void and value.base is not None
    return value.dtype.hasobject or (
        value.base is not None and sys.getrefcount(value.base) > _UNDER_ONE_VIEW)
