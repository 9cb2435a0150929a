"""Which sample each loading process is working on, in a file that outlives the process."""
from __future__ import annotations

import contextlib
import functools
import json
import mmap
import os
import struct
import tempfile
import uuid
from pathlib import Path
from typing import Any, Generator, Iterable, Iterator, NamedTuple

from torch.utils.data import get_worker_info

from ..base.process import has_ended

# The iteration, or 0 between samples; the process; whether it has loaded any; the index as JSON.
_SLOT = struct.Struct('<qq?1007s')
_SLOTS = 65  # the training process, then its workers


class Loading(NamedTuple):
    iteration: int  # counted from 1
    pid: int
    sample: Any  # the dataset index, as `as_stored` gives it


def as_stored(index: Any) -> Any:
    """Returns a dataset index of any kind as JSON holds it."""
    return json.loads(_as_json(index))


def _as_json(index: Any) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, 'tolist') else repr(value)

    return str(index) if type(index) is int else json.dumps(index, default=plain, skipkeys=True)


def under_way(content: bytes) -> list[Loading]:
    """Returns the samples that were being loaded, by such a file's content, the earliest first."""
    found = []
    for iteration, pid, _, text in _slots(content):
        with contextlib.suppress(ValueError):  # an index that is too long was cut
            found += [Loading(iteration, pid, json.loads(text.rstrip(b'\0')))] if iteration else []
    return sorted(found, key=lambda each: each.iteration)


def any_loaded(content: bytes) -> bool:
    return any(loaded for _, _, loaded, _ in _slots(content))


def _slots(content: bytes) -> Iterable[Any]:
    return _SLOT.iter_unpack(content) if len(content) == _SLOT.size * _SLOTS else ()


class SampleNotes:
    """Notes are writes to mapped memory, so they cost no system call."""

    def __init__(self, path: str, name: str) -> None:
        self._path, self._name = path, name
        self._memory = mmap.mmap(-1, _SLOT.size * _SLOTS)
        # Training goes on without notes if the file cannot be mapped.
        with contextlib.suppress(OSError, ValueError), open(path, 'r+b') as file:
            self._memory = mmap.mmap(file.fileno(), _SLOT.size * _SLOTS)
        self._file: Any = None

    @classmethod
    def create(cls, path: Path | None = None) -> SampleNotes:
        """Without a path, the file has no name and lasts as long as this object."""
        file: Any = None
        with contextlib.suppress(OSError):
            file = open(path, 'wb', 0) if path else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            file.write(bytes(_SLOT.size * _SLOTS))
        notes = cls(str(path or f'/proc/{os.getpid()}/fd/{file and file.fileno()}'),
                    uuid.uuid4().hex)
        notes._file = file
        return notes

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_this_worker, (self._path, self._name)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def forget_samples(self) -> None:
        """Workers that were stopped on purpose may have left theirs."""
        for number in range(_SLOTS):
            struct.pack_into('<q', self._memory, number * _SLOT.size, 0)

    def of_dead_workers(self) -> list[Loading]:
        return [each for each in under_way(self._memory[:]) if has_ended(each.pid)]

    def noting(self, iteration: int, indices: Iterable[Any]) -> Generator[Any, None, None]:
        """Yields the indices. Each counts as being loaded until the next is asked for."""
        worker = get_worker_info()
        start, pid = _SLOT.size * (1 + worker.id % (_SLOTS - 1) if worker else 0), os.getpid()
        loaded = _SLOT.unpack_from(self._memory, start)[2]
        try:
            for index in indices:
                _SLOT.pack_into(self._memory, start, iteration, pid, loaded,
                                _as_json(index).encode())
                yield index
                loaded = True
        finally:
            _SLOT.pack_into(self._memory, start, 0, pid, loaded, b'')


@functools.lru_cache(maxsize=2)
def _in_this_worker(path: str, name: str) -> SampleNotes:
    """`name` tells apart two files that have had the same path."""
    return SampleNotes(path, name)


class NotedBatch(list):
    """The indices of a batch. torch's fetcher iterates over them in the process that loads."""

    def __init__(self, indices: list[Any], notes: SampleNotes, iteration: int) -> None:
        super().__init__(list.__iter__(indices))  # iterating over a `SeededBatch` reseeds
        self._indices, self._notes, self._iteration = indices, notes, iteration

    def __iter__(self) -> Iterator[Any]:
        return self._notes.noting(self._iteration, self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return NotedBatch, (self._indices, self._notes, self._iteration)


class WithheldBatch:
    """Takes the place of a batch that no worker may touch. Loading it raises at once."""

    def __iter__(self) -> Iterator[Any]:
        raise LookupError('This batch has a sample that is to be replaced.')
