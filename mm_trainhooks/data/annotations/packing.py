"""Turns a list or a dict into the bytes that `tables.py` reads."""
from __future__ import annotations

import array
import dataclasses
import datetime
import enum
import hashlib
import io
import numbers
import pickle
import types
from collections import OrderedDict, defaultdict
from pathlib import PurePath
from typing import Any, Iterable, Sequence

import numpy as np

from . import tables
from .tables import WORD, Block, Column

_PROTOCOL = 5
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
        elif not (isinstance(value, _VALUES) or dataclasses.is_dataclass(value)
                  or type(value) is pickle.PickleBuffer):
            raise UnpackableError(f'holds a {type(value).__name__}')
        return NotImplemented


def write_column(file: io.BytesIO, records: Iterable[Any], count: int) -> None:
    start = file.tell()
    first = file.seek(start + (count + 1) * WORD)
    offsets, pickler = array.array('q', [0]), _Pickler(file, _PROTOCOL)
    try:
        for record in records:
            pickler.dump(record)
            pickler.clear_memo()
            offsets.append(file.tell() - first)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise UnpackableError(f'cannot be pickled: {error}') from None
    file.write(bytes(-file.tell() % WORD))
    file.seek(start)
    file.write(offsets)
    file.seek(0, io.SEEK_END)


def pickled_size(records: Sequence[Any]) -> int:
    file = io.BytesIO()
    write_column(file, records, len(records))
    return file.tell()


def records_of(table: Any) -> Any:
    return table.values() if isinstance(table, dict) else table


def _as_rows(table: Any, source: list[Any]) -> list[Any] | None:
    """Each record as its row in `source`, or as a list of rows, if all of them are there."""
    rows = {id(record): row for row, record in enumerate(source)}
    try:
        return [rows[id(record)] if id(record) in rows or type(record) is not list
                else [rows[id(item)] for item in record] for record in records_of(table)]
    except KeyError:
        return None


class Parcel:
    """One table, packed in this process's own memory.

    An index of the records of a list among `earlier`, such as pycocotools', holds only their rows.
    """

    def __init__(self, table: Any, earlier: Sequence[Parcel] = ()) -> None:
        self.table = table
        self.source: Parcel | None = None
        self.content = table.data if isinstance(table, np.ndarray) else self._pack(earlier)
        self.digest = hashlib.blake2b(self.content, digest_size=16).digest()

    def _pack(self, earlier: Sequence[Parcel]) -> memoryview:
        table, file = self.table, io.BytesIO()
        if isinstance(table, dict) and not all(
                issubclass(kind, (str, numbers.Integral)) for kind in set(map(type, table))):
            raise UnpackableError('has keys that are neither text nor whole numbers')
        write_column(file, self._entries(earlier), len(table))
        if isinstance(table, dict):
            write_column(file, table, len(table))
            hashes = np.fromiter(map(tables.stable_hash, table), np.int64, len(table))
            order = hashes.argsort(kind='stable')
            file.write(hashes[order].data)
            file.write(order.astype(np.int64).data)
        return file.getbuffer()

    def _entries(self, earlier: Sequence[Parcel]) -> Iterable[Any]:
        first = next((record for record in records_of(self.table)
                      if type(record) is not list or record), None)
        first = first[0] if type(first) is list else first
        for parcel in earlier if type(first) is dict else ():
            if type(parcel.table) is list and id(first) in map(id, parcel.table):
                rows = _as_rows(self.table, parcel.table)
                if rows is not None:
                    self.source = parcel
                    return rows
        return records_of(self.table)

    def _column(self, block: Block, starts: dict[bytes, int]) -> Column:
        return Column(block, starts[self.digest], len(self.table),
                      self.source._column(block, starts) if self.source else None)

    def is_in(self, starts: dict[bytes, int]) -> bool:
        return self.digest in starts and (self.source is None or self.source.is_in(starts))

    def stand_in(self, block: Block, starts: dict[bytes, int]) -> Any:
        """`starts` says where in the block each digest's content lies."""
        table = self.table
        if isinstance(table, np.ndarray):
            return tables.shared_bytes(block, starts[self.digest], len(table))
        empty = defaultdict(table.default_factory) if type(table) is defaultdict else type(table)()
        kind = tables.PackedDict if isinstance(table, dict) else tables.PackedList
        return kind(self._column(block, starts), empty)
