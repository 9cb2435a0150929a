"""Copies folders into a cache's block, from several threads, since storage is slow by latency."""
from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from pathlib import Path
from typing import Callable, Iterator, Sequence

from . import cache

_THREADS = 16
# Each thread holds a whole file in memory. Anything larger is an archive, not a sample.
LARGEST_FILE = 256 * 2**20
_MISFITS_TO_GIVE_UP = 100


def _walk(folders: Sequence[Path]) -> Iterator[str]:
    """Follows links, of which datasets are full, and visits no folder twice."""
    visited = set()
    for top in folders:
        for folder, children, names in os.walk(top, followlinks=True):
            real = os.path.realpath(folder)
            if real in visited:
                children.clear()
                continue
            visited.add(real)
            children.sort()
            yield from (os.path.join(real, name) for name in sorted(names))


def _let_timestamp_age(status: os.stat_result) -> None:
    """A write within the same tick of the file system's clock would leave no trace."""
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    age = time.time() - status.st_ctime
    if -tick < age < tick:
        time.sleep(tick - age)


class Filler:
    """Starts at once. Its counts may be read at any time."""

    def __init__(self, descriptor: int, folders: Sequence[Path], budget: int,
                 read: Callable[[str], bytes]) -> None:
        self.budget = budget
        self.found = self.kept = self.kept_bytes = self.unreadable = self.too_large = 0
        self.listed = False
        # Its own, so that a thread stuck in storage can never write to a number that was reused.
        self._descriptor = os.dup(descriptor)
        self._folders = folders
        self._read = read
        self._lock = threading.Lock()
        self._entries = bytearray()
        self._end = cache.HEADER.size
        self._reserved = self._misfits = 0
        self._stopping = False
        self._error: BaseException | None = None
        self._thread = self._start(self._fill)

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._error, self._stopping = error, True

        thread = threading.Thread(target=guarded, name='mm_trainhooks-cache', daemon=True)
        thread.start()
        return thread

    def wait(self, seconds: float) -> bool:
        """Whether the block is finished. Raises what a thread raised."""
        self._thread.join(seconds)
        if self._error is not None:
            raise self._error
        return not self._thread.is_alive()

    def abandon(self) -> None:
        self._stopping = True

    def _fill(self) -> None:
        try:
            paths = []
            for path in _walk(self._folders):
                if self._stopping:
                    return
                paths.append(path)
                self.found += 1
            self.listed = True
            remaining = iter(paths)
            for thread in [self._start(lambda: self._copy_all(remaining)) for _ in range(_THREADS)]:
                thread.join()
            try:
                cache.write_index(self._descriptor, self._entries, self._end)
            except OSError:  # something else has taken the memory meanwhile
                os.ftruncate(self._descriptor, 0)
                self.kept = self.kept_bytes = 0
        finally:
            os.close(self._descriptor)

    def _copy_all(self, paths: Iterator[str]) -> None:
        for path in paths:
            if self._stopping or self._misfits >= _MISFITS_TO_GIVE_UP:
                return
            try:
                self._copy(path)
            except OSError:
                with self._lock:
                    self.unreadable += 1

    def _copy(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f'{path} is not a regular file')
        if not self._reserve(status.st_size):
            return
        _let_timestamp_age(status)
        content, key = self._read(path), cache.key_of(path, status)
        if cache.key_of(path, os.stat(path)) != key:
            raise OSError(f'{path} changed while it was read')
        with self._lock:
            offset, self._end = self._end, self._end + len(content)
        with contextlib.suppress(OSError):  # shared memory is full, so the file stays on disk
            cache.write_at(self._descriptor, content, offset)
            with self._lock:
                self._entries += cache.ENTRY.pack(*key, offset, len(content))
                self.kept += 1
                self.kept_bytes += len(content)

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if size > LARGEST_FILE:
                self.too_large += 1
                return False
            if self._reserved + size > self.budget:
                self._misfits += 1
                return False
            self._reserved += size
            self._misfits = 0
            return True
