"""Files kept in one block of shared memory: a header, their contents, and a sorted index.

The index is in the block too, so a million files cost a worker no memory of its own.
"""
from __future__ import annotations

import bisect
import functools
import hashlib
import mmap
import os
import struct
from multiprocessing import reduction
from typing import Any

import numpy as np

HEADER = struct.Struct('QQ')  # where the index begins, and its number of entries
ENTRY = struct.Struct('QQQQ')  # the two halves of a key, the offset and the size
_KEY = struct.Struct('QQ')
_real_folder = functools.lru_cache(maxsize=4096)(os.path.realpath)


def key_of(path: str, status: os.stat_result) -> tuple[int, int]:
    """Names one version of a file, so that a changed file is simply not found."""
    folder, _, name = path.rpartition(os.sep)
    text = (f'{_real_folder(folder)}/{name}/{status.st_ino}/{status.st_size}/'
            f'{status.st_mtime_ns}/{status.st_ctime_ns}')
    return _KEY.unpack(hashlib.blake2b(text.encode('utf-8', 'surrogateescape'),
                                       digest_size=_KEY.size).digest())


def write_at(descriptor: int, content: Any, offset: int) -> None:
    """Writes without a mapping, in which running out of memory is SIGBUS and not an error."""
    rest = memoryview(content).cast('B')
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def write_index(descriptor: int, entries: bytes | bytearray, end: int) -> None:
    """Finish a block whose contents reach to `end`."""
    rows = np.frombuffer(entries, np.uint64).reshape(-1, 4)
    start = end + -end % mmap.ALLOCATIONGRANULARITY
    if len(rows):
        write_at(descriptor, rows[rows[:, 0].argsort()].T.tobytes(), start)
        write_at(descriptor, HEADER.pack(start, len(rows)), 0)


class FileCache:
    """Reads a finished block, whose descriptor it owns. One with no header holds nothing."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        header = os.pread(descriptor, HEADER.size, 0).ljust(HEADER.size, b'\0')
        start, self._count = HEADER.unpack(header)
        # Column by column: all first halves of the keys, then all second halves, and so on.
        self._index = memoryview(mmap.mmap(
            descriptor, self._count * ENTRY.size, access=mmap.ACCESS_READ, offset=start)
            if self._count else b'').cast('Q')

    def get(self, path: Any) -> bytes | None:
        """None unless the file is here as it now is in storage."""
        index, count = self._index, self._count
        if not count:
            return None
        try:
            path = os.fsdecode(path)
            first, second = key_of(path, os.stat(path))
        except (OSError, TypeError, ValueError):
            return None  # the stack's own reader words the error
        row = bisect.bisect_left(index, first, 0, count)
        if row == count or index[row] != first or index[count + row] != second:
            return None
        return os.pread(self._descriptor, index[3 * count + row], index[2 * count + row])

    def close(self) -> None:
        self._count, self._index = 0, memoryview(b'')
        os.close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (reduction.DupFd(self._descriptor),)


def _arrive(handle: Any) -> FileCache:
    return FileCache(handle.detach())
