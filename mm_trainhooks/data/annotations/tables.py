"""Stand-ins for a list, a dict and an array of bytes, whose contents lie in shared memory.

A table is a column of pickles: their offsets, then the pickles. A dict has one for its values, one
for its keys, and then the keys' sorted hashes with the row of each. No part of it is a
Python object, whose reference count would make a reading process copy the page.
"""
from __future__ import annotations

import bisect
import copy
import mmap
import operator
import os
import pickle
import weakref
import zlib
from collections import abc
from multiprocessing import context, reduction
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

WORD = 8


class Block:
    """Owns its descriptor, which is closed with the last table: datasets outlive a run."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))

    def words(self, start: int, count: int) -> Any:
        return self._memory[start:start + count * WORD].cast('q')

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (reduction.DupFd(self.descriptor),)


def _arrive(handle: Any) -> Block:
    return Block(handle.detach())


def _starting_a_worker() -> bool:
    """Any other pickle may be read where the block is out of reach, and gets the contents."""
    return context.get_spawning_popen() is not None


def stable_hash(key: Any) -> int:
    """Python's own differs between processes for a str, though not for a number."""
    return zlib.crc32(key.encode('utf-8', 'surrogatepass')) if isinstance(key, str) else hash(key)


class Column:
    """With a `source`, its entries are rows of that column, or lists of them."""

    def __init__(self, block: Block, start: int, count: int, source: Column | None = None) -> None:
        self.block, self.start, self.count, self._source = block, start, count, source
        self._offsets = block.words(start, count + 1)
        self._first = start + (count + 1) * WORD

    @property
    def end(self) -> int:
        end = self._first + self._offsets[self.count]
        return end + -end % WORD

    def read(self, row: int) -> Any:
        # Not through the mapping, whose pages would swell each worker's size as `top` shows it.
        offset = self._offsets[row]
        value = pickle.loads(os.pread(self.block.descriptor, self._offsets[row + 1] - offset,
                                      self._first + offset))
        if self._source is None:
            return value
        read = self._source.read
        return read(value) if type(value) is int else list(map(read, value))

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(self.count))

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.block, self.start, self.count, self._source)


class Packed:
    """Passes for its kind with `isinstance`. It is no subclass, which C code would find empty.

    A process that changes the table itself gets an ordinary one of its own behind this object.
    """

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Code that rebuilds a container as `type(table)(items)` gets a plain one."""
        if args and type(args[0]) is Column:
            return super().__new__(cls)
        return (dict if issubclass(cls, abc.Mapping) else list)(*args, **kwargs)

    def __init__(self, rows: Column, empty: Any) -> None:
        self._rows, self._empty = rows, empty
        self._own: Any = None
        self.edits = 0  # so that a resume can tell that a hook has changed the table

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._empty)

    def _unpack(self) -> Any:
        raise NotImplementedError

    def _plain(self) -> Any:
        return self._unpack() if self._own is None else self._own

    def _editable(self) -> Any:
        self._own = self._plain()
        self.edits += 1
        return self._own

    def __len__(self) -> int:
        return self._rows.count if self._own is None else len(self._own)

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
        return type(self)(self._rows, self._empty) if self._own is None else self._own.copy()

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """An ordinary table, since a deep copy is made to have its records edited."""
        return self._unpack() if self._own is None else copy.deepcopy(self._own, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._own is None and _starting_a_worker():
            return type(self), (self._rows, self._empty)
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
        return iter(self._rows if self._own is None else self._own)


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

    def __init__(self, rows: Column, empty: Any) -> None:
        super().__init__(rows, empty)
        self._keys = Column(rows.block, rows.end, rows.count)
        self._hashes = rows.block.words(self._keys.end, 2 * rows.count)

    def _unpack(self) -> Any:
        plain = self._empty.copy()
        plain.update(zip(self._keys, self._rows))
        return plain

    def _row(self, key: Any) -> int | None:
        hashes, count, wanted = self._hashes, self._rows.count, stable_hash(key)
        place = bisect.bisect_left(hashes, wanted, 0, count)
        while place < count and hashes[place] == wanted:
            if self._keys.read(hashes[count + place]) == key:
                return hashes[count + place]
            place += 1
        return None

    def __getitem__(self, key: Any) -> Any:
        if self._own is not None:
            return self._own[key]
        row = self._row(key)
        # An empty one knows what to do about a missing key: raise, or make a default.
        return self._empty.copy()[key] if row is None else self._rows.read(row)

    def __contains__(self, key: Any) -> bool:
        return self._row(key) is not None if self._own is None else key in self._own

    def get(self, key: Any, default: Any = None) -> Any:
        if self._own is not None:
            return self._own.get(key, default)
        row = self._row(key)
        return default if row is None else self._rows.read(row)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys if self._own is None else self._own)


class _Place(NamedTuple):
    block: Block
    start: int
    size: int


class SharedBytes(np.ndarray):
    """For records that are serialized already, as by MMEngine's BaseDataset in every rank."""

    _place: _Place | None = None  # which a slice or a copy does not inherit

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._place is not None and _starting_a_worker():
            return shared_bytes, tuple(self._place)
        return np.asarray(self).__reduce_ex__(protocol)


def shared_bytes(block: Block, start: int, size: int) -> SharedBytes:
    skipped = start % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(block.descriptor, skipped + size, access=mmap.ACCESS_COPY,
                       offset=start - skipped)
    array = np.frombuffer(memory, np.uint8, size, skipped).view(SharedBytes)
    array._place = _Place(block, start, size)
    return array
