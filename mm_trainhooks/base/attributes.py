"""Reads the attributes of objects that others built, and tells data from machinery."""
from __future__ import annotations

import array
import contextlib
import functools
import types
from typing import Any, Callable, TypeVar

import torch

from . import known_classes as known
from .patching import patched_names

T = TypeVar('T')
ATOMS = frozenset({type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device,
                   torch.Size})
PYTHON_ARRAYS = (bytearray, array.array)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType,
         functools.partial)


def once_for_each_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=None)(function)


def package_of(kind: Any) -> str:
    return (getattr(kind, '__module__', None) or '').partition('.')[0]


@once_for_each_class
def _slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for base in kind.__mro__ if '__slots__' in vars(base)
                 for name, member in vars(base).items()
                 if isinstance(member, types.MemberDescriptorType))


def fields_of(instance: Any) -> dict[str, Any]:
    """Returns the attributes, without our own patches. It calls no property or `__getattr__`."""
    fields = {}
    for name in _slots(type(instance)):
        with contextlib.suppress(AttributeError):  # it is not set
            fields[name] = object.__getattribute__(instance, name)
    if type(instance).__dictoffset__:
        fields.update(vars(instance))
    for name in patched_names(instance):
        fields.pop(name, None)
    return fields


def put_field(instance: Any, name: str, value: Any) -> None:
    if isinstance(instance, type):
        setattr(instance, name, value)
    elif name in _slots(type(instance)):
        object.__setattr__(instance, name, value)
    else:
        vars(instance)[name] = value


@once_for_each_class
def is_machinery(kind: Any) -> bool:
    """Code, or an object that leads everywhere or belongs to one process: never walked into."""
    return (issubclass(kind, _CODE) or not (kind.__dictoffset__ or _slots(kind))
            or any(base.__name__ in known.MACHINERY or package_of(base) in known.SYSTEM_PACKAGES
                   or (base.__name__ in known.MACHINERY_OF_TORCH
                       and package_of(base).startswith('torch'))
                   for base in kind.__mro__))


@once_for_each_class
def loads_data(kind: Any) -> bool:
    names = {name for base in kind.__mro__ for name in (base.__name__, *vars(base))}
    return bool(names & {'DataLoader', 'Dataset', 'Sampler'}) or (
        {'__getitem__', '__len__'} <= names and kind.__name__.endswith('Dataset'))


def is_the_stacks(kind: Any) -> bool:
    return package_of(kind) in known.STACK_PACKAGES
