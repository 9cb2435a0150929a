"""Replacements for a list, a dict and an array of bytes, whose contents lie in shared memory.

A list is one column. A dict has one for its values, one for its keys, and then the keys' sorted
hashes with the row of each.
"""
from __future__ import annotations

import bisect
import copy
import itertools
import mmap
import operator
import os
import pickle
import zlib
from collections import abc
from multiprocessing import context
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from .columns import Block, Column
from .loans import Loans
from .pickling import signature

_COMPARED_BYTES = 1 << 24


def _starting_a_worker() -> bool:
    """Any other pickle may be read where the block is out of reach, and gets the contents."""
    return context.get_spawning_popen() is not None


def stable_hash(key: Any) -> int:
    """Python's own differs between processes for a str, though not for a number."""
    return zlib.crc32(key.encode('utf-8', 'surrogatepass')) if isinstance(key, str) else hash(key)


class Packed:
    """Passes for its kind with `isinstance`. It is no subclass, which C code would find empty.

    A process that changes the table itself gets an ordinary one of its own behind this object.
    """

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Code that rebuilds a container as `type(table)(items)` gets a plain one."""
        if args and isinstance(args[0], Loans):
            return super().__new__(cls)
        return (dict if issubclass(cls, abc.Mapping) else list)(*args, **kwargs)

    def __init__(self, rows: Loans, empty: Any) -> None:
        self._rows, self._empty = rows, empty
        self._own: Any = None
        self._added = empty.copy()  # what a defaultdict has made for missing keys
        self._edits = 0
        self._last_seen: Any = (0, None)

    @property
    def edits(self) -> int:
        """Differs from its last value if the table, or anything in a record, has changed since.

        This looks at all records that are in use, so it is too slow for every step.
        """
        seen = signature(self._own) if self._own is not None else (
            self._rows.count_edits(), signature(self._added) if self._added else None)
        self._edits += seen != self._last_seen
        self._last_seen = seen
        return self._edits

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._empty)

    def _unpack(self) -> Any:
        raise NotImplementedError

    def _plain(self) -> Any:
        return self._unpack() if self._own is None else self._own

    def _editable(self) -> Any:
        self._own = self._plain()
        return self._own

    def __len__(self) -> int:
        return self._rows.count + len(self._added) if self._own is None else len(self._own)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._editable()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._editable()[key]

    def __getattr__(self, name: str) -> Any:
        """All methods that are left edit the table: `append`, `sort`, `update` and so on."""
        if name.startswith('_') or name == 'fromkeys' or not callable(getattr(self._empty, name)):
            return getattr(object.__getattribute__(self, '_empty'), name)
        return lambda *args, **kwargs: getattr(self._editable(), name)(*args, **kwargs)

    def __eq__(self, other: Any) -> bool:
        return other is self or self._plain() == other

    def __repr__(self) -> str:
        return f'<shared {self.__class__.__name__} of {len(self):,} records>'

    def copy(self) -> Any:
        if self._own is not None:
            return self._own.copy()
        twin = type(self)(self._rows, self._empty)
        twin._added = self._added.copy()
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """An ordinary table, since a deep copy is made to have its records edited."""
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._own is None and _starting_a_worker():
            return type(self), (self._rows, self._empty), {'_added': self._added}
        return copy.copy, (self._plain(),)


def _on_plain(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any, Any]:
    """An operator, its reflection, and its form in place."""
    def in_place(table: Packed, other: Any) -> Packed:
        getattr(operator, f'i{operation.__name__.rstrip("_")}')(table._editable(), other)
        return table

    return (lambda table, other: operation(table._plain(), other),
            lambda table, other: operation(other, table._plain()), in_place)


class PackedList(Packed, abc.Sequence):  # type: ignore[type-arg]
    __add__, __radd__, __iadd__ = _on_plain(operator.add)
    __mul__, __rmul__, __imul__ = _on_plain(operator.mul)
    __lt__, __gt__ = _on_plain(operator.lt)[:2]
    __le__, __ge__ = _on_plain(operator.le)[:2]

    def _unpack(self) -> list[Any]:
        return list(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if self._own is not None:
            return self._own[index]
        rows = range(self._rows.count)[index]
        return self._rows.read(rows) if type(rows) is int else list(map(self._rows.read, rows))

    def __iter__(self) -> Iterator[Any]:
        row = 0
        while row < len(self):  # as a list does, since the loop may edit the table
            yield self[row]
            row += 1


def _backwards(items: Any) -> Iterator[Any]:
    return reversed(list(items))


def _view(kind: type) -> Callable[[Any], Any]:
    """`abc`'s views, unlike a dict's, cannot be reversed."""
    view = type(kind.__name__, (kind,), {'__reversed__': _backwards})
    return lambda table: view(table)


class PackedDict(Packed, abc.Mapping):  # type: ignore[type-arg]
    __or__, __ror__, __ior__ = _on_plain(operator.or_)
    keys, values, items = _view(abc.KeysView), _view(abc.ValuesView), _view(abc.ItemsView)
    __reversed__ = _backwards

    def __init__(self, rows: Loans, empty: Any) -> None:
        super().__init__(rows, empty)
        block = rows.column.block
        self._keys = Column(block, rows.column.end, rows.count)
        self._hashes = block.words(self._keys.end, 2 * rows.count)

    def _packed_keys(self) -> Iterator[Any]:
        return map(pickle.loads, map(self._keys.read, range(self._keys.count)))

    def _unpack(self) -> Any:
        plain = self._empty.copy()
        plain.update(zip(self._packed_keys(), self._rows))
        plain.update(self._added)
        return plain

    def _row(self, key: Any) -> int | None:
        hashes, count, wanted = self._hashes, self._rows.count, stable_hash(key)
        place = bisect.bisect_left(hashes, wanted, 0, count)
        while place < count and hashes[place] == wanted:
            if pickle.loads(self._keys.read(hashes[count + place])) == key:
                return hashes[count + place]
            place += 1
        return None

    def __getitem__(self, key: Any) -> Any:
        if self._own is not None:
            return self._own[key]
        row = self._row(key)
        return self._added[key] if row is None else self._rows.read(row)

    def __contains__(self, key: Any) -> bool:
        if self._own is not None:
            return key in self._own
        return self._row(key) is not None or key in self._added

    def get(self, key: Any, default: Any = None) -> Any:
        if self._own is not None:
            return self._own.get(key, default)
        row = self._row(key)
        return self._added.get(key, default) if row is None else self._rows.read(row)

    def __iter__(self) -> Iterator[Any]:
        if self._own is not None:
            return iter(self._own)
        return itertools.chain(self._packed_keys(), self._added)


class _Place(NamedTuple):
    block: Block
    start: int
    size: int


class SharedBytes(np.ndarray):
    """Shares records that are serialized already, as by MMEngine's BaseDataset in every rank."""

    _place: _Place | None = None  # which a slice or a copy does not inherit

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._place is not None and _starting_a_worker() and _is_at(self, self._place):
            return shared_bytes, tuple(self._place)
        return np.asarray(self).__reduce_ex__(protocol)


def _is_at(array: SharedBytes, place: _Place) -> bool:
    """Whether the block still has its contents. An edit reaches only this process's pages."""
    pieces = ((at, array[at:at + _COMPARED_BYTES].tobytes())
              for at in range(0, place.size, _COMPARED_BYTES))
    return all(piece == os.pread(place.block.descriptor, len(piece), place.start + at)
               for at, piece in pieces)


def shared_bytes(block: Block, start: int, size: int) -> SharedBytes:
    skipped = start % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(block.descriptor, skipped + size, access=mmap.ACCESS_COPY,
                       offset=start - skipped)
    array = np.frombuffer(memory, np.uint8, size, skipped).view(SharedBytes)
    array._place = _Place(block, start, size)
    return array
