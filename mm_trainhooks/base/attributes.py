"""Reads the attributes of objects that others built, and tells data from machinery."""
from __future__ import annotations

import array
import dis
import functools
import inspect
import types
from typing import Any

import torch

from . import known_classes as known
from .patching import patched_names

ATOMS = frozenset({type(None), bool, int, float, str, bytes, range, torch.dtype, torch.device,
                   torch.Size})
PYTHON_ARRAYS = (bytearray, array.array)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType,
         functools.partial)


def package_of(kind: Any) -> str:
    return (getattr(kind, '__module__', None) or '').partition('.')[0]


@functools.lru_cache(maxsize=None)
def _slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for base in kind.__mro__ if '__slots__' in vars(base)
                 for name, member in vars(base).items()
                 if isinstance(member, types.MemberDescriptorType))


def fields_of(instance: Any) -> dict[str, Any]:
    """Without our own patches, and without calling any property."""
    fields = {name: getattr(instance, name) for name in _slots(instance.__class__)
              if hasattr(instance, name)}
    if type(instance).__dictoffset__:
        fields.update(vars(instance))
    for name in patched_names(instance):
        fields.pop(name, None)
    return fields


def put_field(instance: Any, name: str, value: Any) -> None:
    if isinstance(instance, type):
        setattr(instance, name, value)
    elif name in _slots(instance.__class__):
        object.__setattr__(instance, name, value)
    else:
        vars(instance)[name] = value


@functools.lru_cache(maxsize=None)
def is_machinery(kind: Any) -> bool:
    """Code, or an object that leads everywhere or belongs to one process: never walked into."""
    return (issubclass(kind, _CODE) or not (kind.__dictoffset__ or _slots(kind))
            or any(base.__name__ in known.MACHINERY or package_of(base) in known.SYSTEM_PACKAGES
                   for base in kind.__mro__))


@functools.lru_cache(maxsize=None)
def loads_data(kind: Any) -> bool:
    names = {name for base in kind.__mro__ for name in (base.__name__, *vars(base))}
    return bool(names & {'DataLoader', 'Dataset', 'Sampler'}) or (
        {'__getitem__', '__len__'} <= names and kind.__name__.endswith('Dataset'))


def is_the_stacks(kind: Any) -> bool:
    return package_of(kind) in known.STACK_PACKAGES


@functools.lru_cache(maxsize=None)
def set_by_the_stack(kind: Any) -> frozenset[str]:
    """The attributes that a class's stock bases assign: times, paths and counters of a launch."""
    members = (member for base in kind.__mro__ if is_the_stacks(base)
               for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return frozenset(code.co_names[argument] for code in codes
                     for operation, argument in zip(code.co_code[::2], code.co_code[1::2])
                     if operation == dis.opmap['STORE_ATTR'])
