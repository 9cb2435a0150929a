"""Checks that a value from a JSON file has the form that its reader expects.

A shape is one of these:

    str, bool, dict     a value of this type
    range(1, 10)        a whole number in this range
    a function          a value for which it returns True
    [shape]             a list of any length
    (shape, shape)      a list of exactly these items
    {str: shape}        an object with any keys
    {'a': shape}        an object with this key. 'a?' may be missing. Other keys are not checked.
"""
from __future__ import annotations

import json
from typing import Any

_LARGEST = 10 ** 15  # it is still a valid date, and sums of such numbers cannot overflow
COUNT = range(_LARGEST)
POSITIVE = range(1, _LARGEST)


def number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def fault(value: Any, shape: Any, where: str = '') -> str | None:
    """Returns a clause about the first part of `value` that does not fit, or None."""
    if isinstance(shape, dict) and isinstance(value, dict):
        wanted = (dict.fromkeys(value, shape[str]) if str in shape else
                  {key.rstrip('?'): each for key, each in shape.items()
                   if not key.endswith('?') or key[:-1] in value})
        missing = [key for key in wanted if key not in value]
        if missing:
            return f'{where}[{missing[0]!r}] is missing'
        parts = [(key, value[key], each) for key, each in wanted.items()]
    elif isinstance(shape, list) and isinstance(value, list):
        parts = [(index, item, shape[0]) for index, item in enumerate(value)]
    elif isinstance(shape, tuple) and isinstance(value, list) and len(value) == len(shape):
        parts = list(zip(range(len(value)), value, shape))
    else:
        return None if _fits(value, shape) else f'{where} cannot be {json.dumps(value)[:40]}'
    return next(filter(None, (fault(item, each, f'{where}[{key!r}]')
                              for key, item, each in parts)), None)


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, type):
        return type(value) is shape
    if isinstance(shape, range):
        return type(value) is int and value in shape
    return callable(shape) and shape(value)
