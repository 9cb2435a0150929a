"""Stores a batch's data samples, boxes and containers as plain values, and builds them again.

Building imports nothing and calls no constructor: it fills new instances of classes that the
process already has.
"""
from __future__ import annotations

import enum
import functools
import sys
from typing import Any

from .plain import Keys, from_plain, to_plain

_CLASS = 'mm_trainhooks.class'


def holds_data(kind: type) -> bool:
    return not any('__del__' in vars(base) or '__call__' in vars(base) for base in kind.__mro__)


def loaded_class(module: str, name: str) -> Any:
    """Returns the class with this qualified name, or None. It imports nothing."""
    kind = functools.reduce(lambda owner, part: getattr(owner, '__dict__', {}).get(part),
                            name.split('.'), sys.modules.get(module))
    return kind if isinstance(kind, type) else None


def pack_object(keys: Keys, value: Any) -> Any:
    kind = value if isinstance(value, type) else type(value)
    tag = {_CLASS: (kind.__module__, kind.__qualname__)}
    if value is kind:
        return tag
    if isinstance(value, enum.Enum):
        return {**tag, 'member': value.name}
    if holds_data(kind) and hasattr(value, '__dict__'):
        return {**tag, 'fields': pack(vars(value))}
    raise TypeError(f'a {kind.__name__} cannot be stored')


def pack(value: Any) -> dict[str, Any]:
    """Raises TypeError over a function or the like, and RecursionError over a cycle."""
    plain, conversions = to_plain(value, pack_object)
    return {'value': plain, 'conversions': conversions}


def unpack(packed: dict[str, Any]) -> Any:
    """Uses `packed` up. Raises LookupError over a class that is not loaded."""
    return build(from_plain(packed['value'], packed['conversions']))


def build(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(build, value))
    if not isinstance(value, dict):
        return value
    if _CLASS not in value:
        for key, item in value.items():
            value[key] = build(item)
        return value
    module, name = value[_CLASS]
    kind = loaded_class(module, name)
    if kind is None or ('fields' in value and not holds_data(kind)):
        raise LookupError(f'{module}.{name} is not a loaded class that holds data')
    if 'member' in value:
        return kind.__members__[value['member']]
    if 'fields' not in value:
        return kind
    instance: Any = object.__new__(kind)
    vars(instance).update(unpack(value['fields']))
    return instance
