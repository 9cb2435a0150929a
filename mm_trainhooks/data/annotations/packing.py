"""Turns lists and dicts into the bytes that `tables.py` reads."""
from __future__ import annotations

import array
import hashlib
import io
import itertools
import numbers
import pickle
from collections import defaultdict
from typing import Any, Iterable, Iterator

import numpy as np

from . import tables
from .columns import WORD, Block, Column
from .holders import held_parts, is_constant, other_holders
from .loans import IndexLoans, Loans
from .pickling import Pins, UnpackableError, encode_each

_AT_ONCE = 256  # records


def records_of(table: Any) -> Any:
    return table.values() if isinstance(table, dict) else table


def pack(candidates: list[Any]) -> tuple[list[list[Parcel]], dict[int, str]]:
    """Returns families, and by id why a table is in none.

    A family is a table, followed by the indexes of its records, such as pycocotools'. They are
    shared together or not at all, since all of them must give the same object for a record.
    """
    problems: dict[int, str] = {}
    kin: dict[int, tuple[Any, list[tuple[Any, list[Any]]]]] = {}  # each source, with its indexes
    for table in sorted(candidates, key=_sources_first):
        if isinstance(table, dict) and not all(
                issubclass(kind, (str, numbers.Integral)) for kind in set(map(type, table))):
            problems[id(table)] = 'has keys that are neither text nor whole numbers'
            continue
        source, rows = _find_source(table, [source for source, _ in kin.values()])
        if source is None:
            kin[id(table)] = table, []
        else:
            kin[id(source)][1].append((table, rows))
    families = []
    for source, indexes in kin.values():
        try:
            families.append(_family(source, indexes))
        except UnpackableError as error:
            problems.update(dict.fromkeys([id(source), *(id(index) for index, _ in indexes)],
                                          str(error)))
    return families, problems


def _sources_first(table: Any) -> tuple[int, int, int]:
    """A dict may be an index of a list, and so may a list of some of its records."""
    if type(table) is list:
        return 0, -len(set(map(id, table))), len(table)
    return int(isinstance(table, dict)), 0, 0


def _find_source(table: Any, earlier: list[Any]) -> tuple[Any, list[Any]]:
    """Returns the list that has all records of `table`, and each as its row or a list of rows."""
    first = next((record for record in records_of(table)
                  if type(record) is not list or record), None)
    first = first[0] if type(first) is list else first
    for source in earlier if type(first) is dict else ():
        if type(source) is list and id(first) in map(id, source):
            rows = {id(record): row for row, record in enumerate(source) if type(record) is dict}
            try:
                return source, [[rows[id(item)] for item in record] if type(record) is list
                                else rows[id(record)] for record in records_of(table)]
            except KeyError:
                continue
    return None, []


def _family(source: Any, indexes: list[tuple[Any, list[Any]]]) -> list[Parcel]:
    if isinstance(source, np.ndarray):
        return [Parcel(source, source.data)]
    holders = other_holders(records_of(source))
    held_lists = []
    for index, entries in indexes:
        held_lists.append([type(entry) is list and others > 0
                           for entry, others in zip(entries, other_holders(records_of(index)))])
        for entry, held in zip(entries, held_lists[-1]):
            for row in () if held else entry if type(entry) is list else (entry,):
                holders[row] -= 1  # this holder is packed too
    lent = _pick(source, holders)
    if len(lent) > len(source) // 2:
        raise UnpackableError('has records that are also held elsewhere')
    pins = Pins()
    first = Parcel(source, _content(source, _pickles(records_of(source), pins)), pins, lent)
    return [first, *(
        Parcel(index, _content(index, map(pickle.dumps, entries)), None, _pick(index, held), first)
        for (index, entries), held in zip(indexes, held_lists))]


def _pick(table: Any, held: Iterable[int]) -> dict[int, Any]:
    return {row: record for row, (record, others) in enumerate(zip(records_of(table), held))
            if others > 0 and not is_constant(record)}


def _pickles(records: Iterable[Any], pins: Pins) -> Iterator[bytes]:
    rest = iter(records)
    for some in iter(lambda: list(itertools.islice(rest, _AT_ONCE)), []):
        parts = held_parts(some)
        pins.add(parts)
        yield from encode_each(some, pins if parts else None)


def _content(table: Any, pickles: Iterable[bytes]) -> memoryview:
    file = io.BytesIO()
    _write_column(file, pickles, len(table))
    if isinstance(table, dict):
        _write_column(file, _pickles(table, Pins()), len(table))
        hashes = np.fromiter(map(tables.stable_hash, table), np.int64, len(table))
        order = hashes.argsort(kind='stable')
        file.write(hashes[order].data)
        file.write(order.astype(np.int64).data)
    return file.getbuffer()


def _write_column(file: io.BytesIO, pickles: Iterable[bytes], count: int) -> None:
    start, offsets = file.tell(), array.array('q', [0])
    file.seek(start + (count + 1) * WORD)
    for content in pickles:
        offsets.append(offsets[-1] + file.write(content))
    file.write(bytes(-file.tell() % WORD))
    file.seek(start)
    file.write(offsets)
    file.seek(0, io.SEEK_END)


def empty_like(table: Any) -> Any:
    return defaultdict(table.default_factory) if type(table) is defaultdict else type(table)()


class Parcel:
    """One table, packed in this process's own memory. An index holds only rows of its `source`."""

    def __init__(self, table: Any, content: memoryview, pins: Pins | None = None,
                 lent: dict[int, Any] | None = None, source: Parcel | None = None) -> None:
        self.table, self.content = table, content
        self.digest = hashlib.blake2b(content, digest_size=16).digest()
        self._pins, self._lent, self._source = pins, lent, source

    def replacement(self, block: Block, starts: dict[bytes, int]) -> Any:
        """`starts` says where in the block each digest's content lies. A source must come first."""
        table = self.table
        if isinstance(table, np.ndarray):
            return tables.shared_bytes(block, starts[self.digest], len(table))
        column = Column(block, starts[self.digest], len(table))
        if self._source is None:
            self._loans = Loans(column, self._pins, self._lent)
        else:
            self._loans = index = IndexLoans(column, None, self._lent)
            index.source = self._source._loans
        kind = tables.PackedDict if isinstance(table, dict) else tables.PackedList
        return kind(self._loans, empty_like(table))
