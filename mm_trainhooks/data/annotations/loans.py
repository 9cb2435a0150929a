"""Lends out the records of a column so that edits last, as they would in an ordinary table.

A record that was read stays here, and the next read gives the same object. From time to time the
records that nobody holds any more are taken back. One that was edited is then pickled again, into
this process's own memory. The others are dropped.
"""
from __future__ import annotations

import math
import operator
import os
import pickle
import threading
import weakref
from typing import Any, Iterator

from .columns import Column
from .holders import EDITABLE, held_parts, other_holders
from .pickling import Pins, UnpackableError, encode, signature
from .snapshots import Snapshot

_LEAST_LOANS = 32  # before any are taken back
_MOST_SNAPSHOTS = 256  # a hook may hold all records, and each snapshot takes as much memory again
_ALL: weakref.WeakSet[Loans] = weakref.WeakSet()
_LOCK = threading.RLock()  # a dataset may read with several threads
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release,
                    after_in_child=_LOCK.release)


def take_back_all() -> None:
    """Call this before workers start, or each would inherit what a hook has read."""
    for loans in sorted(_ALL, key=lambda loans: not isinstance(loans, IndexLoans)):
        loans.take_back()


class Loans:
    def __init__(self, column: Column, pins: Pins | None = None,
                 lent: dict[int, Any] | None = None) -> None:
        """`lent` has the records, by row, that had another holder when they were packed."""
        self.column, self.count = column, column.count
        self._pins = pins or Pins()
        self._lent = lent or {}
        self._snapshots: dict[int, Snapshot] = {}  # of lent records in which no edit was seen
        self._edited: dict[int, bytes] = {}
        self._signatures: dict[int | None, Any] = {}  # of what has no pickle: rows, and the pins
        self._edits = 0
        self._due: float = _LEAST_LOANS
        _ALL.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it for a spawned worker.

        The state comes last, since a record may lead back to its table.
        """
        return type(self), (self.column,), {**vars(self), '_snapshots': {}}

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, range(self.count))

    def read(self, row: int) -> Any:
        with _LOCK:
            record = self._lent.get(row)
            if record is None:
                record = self._decode(self._content(row))
                if self._is_ours_to_lend(record):
                    if len(self._lent) >= self._due:
                        self.take_back()
                    self._lent[row] = record
                    snapshot = len(self._snapshots) < _MOST_SNAPSHOTS and self._snapshot(record)
                    if snapshot:
                        self._snapshots[row] = snapshot
            return record

    def count_edits(self) -> int:
        """Grows whenever a record has changed since the last call, even one that is still held."""
        with _LOCK:
            self.take_back(look_at_all=True)
            now = signature(self._pins.objects)
            self._edits += self._signatures.get(None, now) != now
            self._signatures[None] = now
            return self._edits

    def take_back(self, look_at_all: bool = False) -> None:
        with _LOCK:
            lent, self._due = self._lent, math.inf  # looking at a record may read this table
            try:
                self._drop_the_unchanged()
                for row, others in zip(list(lent), other_holders(lent.values())):
                    if row in self._snapshots or (others and not look_at_all):
                        continue
                    parts = self._held_parts(lent[row])
                    free = not others and all(id(part) in self._pins.numbers for part in parts)
                    if (free or look_at_all) and self._store(row, bool(parts)) and free:
                        del lent[row]
            finally:
                self._due = max(_LEAST_LOANS, 2 * len(lent))

    def _drop_the_unchanged(self) -> None:
        for row in list(self._snapshots):
            if not self._snapshots[row].is_unchanged():
                del self._snapshots[row]
            elif not self._snapshots[row].is_held():
                del self._snapshots[row], self._lent[row]

    def _store(self, row: int, has_pins: bool) -> bool:
        """Notes any edit of a lent record. Returns whether its pickle can now stand in for it."""
        try:
            content = self._new_content(row, self._pins if has_pins else None)
        except UnpackableError:
            now = signature(self._lent[row])
            self._edits += self._signatures.get(row) != now
            self._signatures[row] = now
            return False
        if content is not None:
            self._edited[row] = content
        self._edits += self._signatures.pop(row, None) is not None or content is not None
        return True

    def _content(self, row: int) -> bytes:
        return self._edited.get(row) or self.column.read(row)

    def _new_content(self, row: int, pins: Pins | None) -> bytes | None:
        """Returns None if the record is as it was."""
        old, new = self._content(row), encode(self._lent[row], pins)
        # Unpickling alone may change a pickle: it merges equal letters, and reorders a set.
        return None if new == old or new == encode(self._decode(old), pins) else new

    def _decode(self, content: bytes) -> Any:
        return self._pins.decode(content)

    def _is_ours_to_lend(self, record: Any) -> bool:
        return EDITABLE[type(record)]

    def _held_parts(self, record: Any) -> list[Any]:
        return held_parts([record])

    def _snapshot(self, record: Any) -> Snapshot | None:
        return Snapshot.of(record, self._pins.numbers)


class IndexLoans(Loans):
    """Its entries are rows of `source`, or lists of rows. A list that was edited stays lent."""

    source: Loans

    def count_edits(self) -> int:
        return super().count_edits() + self.source.count_edits()

    def _new_content(self, row: int, pins: Pins | None) -> None:
        old, new = self._decode(self._content(row)), self._lent[row]
        if len(old) != len(new) or not all(map(operator.is_, old, new)):
            raise UnpackableError('was edited')

    def _decode(self, content: bytes) -> Any:
        rows, read = pickle.loads(content), self.source.read
        return read(rows) if type(rows) is int else list(map(read, rows))

    def _is_ours_to_lend(self, record: Any) -> bool:
        return type(record) is list

    def _held_parts(self, record: Any) -> list[Any]:
        return []  # `source` looks after them

    def _snapshot(self, record: Any) -> None:
        return None
