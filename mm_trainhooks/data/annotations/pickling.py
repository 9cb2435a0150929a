"""Turns one record into bytes, and back."""
from __future__ import annotations

import dataclasses
import datetime
import enum
import gc
import hashlib
import io
import pickle
import types
from collections import OrderedDict, defaultdict
from pathlib import PurePath
from typing import Any, Iterable

import numpy as np

_PROTOCOL = 5
_DEEPEST = 4
# Beyond Python's own: what a copy is as good as. Any other object may keep a cache or a handle.
_VALUES = (np.generic, np.dtype, complex, range, PurePath, enum.Enum, datetime.date,
           datetime.timedelta, types.SimpleNamespace, OrderedDict, defaultdict, tuple,
           type, types.FunctionType, types.BuiltinFunctionType)


class UnpackableError(Exception):
    """Says why, after the table's name."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # numpy's own pickles take three times as long to read, mostly for their dtype.
        if type(value) is np.ndarray:
            if value.dtype.kind in 'biufU' and value.flags.c_contiguous and value.nbytes:
                return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        elif isinstance(value, (np.integer, np.float32, np.float64)) and value.dtype.kind != 'm':
            return type(value), (value.item(),)
        elif type(value) is np.str_:
            return np.str_, (str(value),)
        elif not (isinstance(value, _VALUES) or dataclasses.is_dataclass(value)
                  or type(value) is pickle.PickleBuffer):
            raise UnpackableError(f'holds a {type(value).__name__}')
        return NotImplemented


class _PinningPickler(_Pickler):
    """It is slower, since it is asked about every number and text too."""

    numbers: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.get(id(value))


class _Unpickler(pickle.Unpickler):
    objects: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.objects[number]


def encode(record: Any, pins: Pins | None = None) -> bytes:
    """Raises UnpackableError."""
    return encode_each([record], pins)[0]


def encode_each(records: Iterable[Any], pins: Pins | None = None) -> list[bytes]:
    pieces: list[bytes] = []
    file = types.SimpleNamespace(write=pieces.append)
    pickler: Any = (_Pickler if pins is None else _PinningPickler)(file, _PROTOCOL)
    if pins is not None:
        pickler.numbers = pins.numbers
    pickles = []
    try:
        for record in records:
            pickler.dump(record)
            pickler.clear_memo()
            pickles.append(b''.join(pieces))
            pieces.clear()
    except UnpackableError:
        raise
    except Exception as error:  # a record's own `__reduce__` may raise anything
        raise UnpackableError(f'cannot be pickled: {error}') from None
    return pickles


class Pins:
    """Parts of records that have several holders, such as a calibration that frames share.

    They stay ordinary objects, so that all holders see an edit. A pickle has only their number.
    """

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id
        self.add(objects)

    def add(self, objects: Iterable[Any]) -> None:
        for each in objects:
            if id(each) not in self.numbers:
                self.numbers[id(each)] = len(self.objects)
                self.objects.append(each)

    def decode(self, content: bytes) -> Any:
        if not self.objects:
            return pickle.loads(content)
        unpickler = _Unpickler(io.BytesIO(content))
        unpickler.objects = self.objects
        return unpickler.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pins, (self.objects,)


def signature(value: Any, depth: int = 0) -> Any:
    """Changes when `value` does. Only for comparing an object with its own earlier self."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        pickle.dump(value, types.SimpleNamespace(write=digest.update), _PROTOCOL - 1)
    except Exception:  # such as a lock, or a lambda
        if depth == _DEEPEST or not isinstance(value, (list, tuple, dict)):
            return id(value)
        return [signature(each, depth + 1) for each in gc.get_referents(value)]
    return digest.digest()
