"""A log that only grows, and that can be put back as it was when a checkpoint was saved.

A checkpoint holds a mark, the sizes of the log's files, so going back to it reads no row. Without a
mark that fits, the log is joined anew from what there is, by the positions that its rows name.
"""
from __future__ import annotations

import os
import re
import time
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from ..base import files

# When a row was written: iterations trained, then 1 for a validation, which follows the last.
Moment = Tuple[int, int]
SOME_VALIDATION = (-1, 1)  # whose row does not tell; taken to follow the row before it
Row = Tuple[Optional[Moment], bytes]
Reader = Callable[[Path, Moment], Iterable[Row]]
Mark = Dict[str, List[int]]  # for each file: its size, and a checksum of its last bytes

_CHECKED_BYTES = 256
_CHUNK = 1 << 22


def _checksum(path: Path, size: int) -> int | None:
    with open(path, 'rb') as file:
        start = file.seek(max(size - _CHECKED_BYTES, 0))
        tail = file.read(size - start)
    return zlib.crc32(tail) if start + len(tail) == size else None


def _copy_start(source: Path, target: Path, size: int) -> None:
    with open(source, 'rb') as original, files.replacing(target) as copy:
        for start in range(0, size, _CHUNK):
            files.write_all(copy, original.read(min(_CHUNK, size - start)))


def timestamp_in(text: str) -> float | None:
    """The last of those that the stacks name a launch by."""
    try:
        return time.mktime(time.strptime(re.findall(r'\d{8}_\d{6}', text)[-1], '%Y%m%d_%H%M%S'))
    except (IndexError, ValueError):
        return None


def begun_at(path: Path) -> float:
    """Takes the time from the file's name if it can, since a copy changes a file's own time."""
    seconds = re.match(r'events\.out\.tfevents\.(\d+)', path.name)
    if seconds:
        return int(seconds[1])
    return timestamp_in('/'.join(path.parts[-3:])) or path.stat().st_mtime


class Journal(ABC):
    """One log of one record."""

    def __init__(self, path: Path, record_id: str) -> None:
        self.path, self.record_id = path, record_id
        self._synced: Mark = {}

    @abstractmethod
    def files(self) -> dict[str, Path]:
        """Returns the files that exist, under keys that stay the same in a copy of the log."""

    @abstractmethod
    def file(self, key: str) -> Path: ...

    @abstractmethod
    def key_for_joined(self, sources: list[Path]) -> str: ...

    def mark(self) -> Mark:
        """All that it covers is on disk, so that it survives what the checkpoint survives."""
        mark = {}
        for key, path in self.files().items():
            size = path.stat().st_size
            known = self._synced.get(key)
            if known is None or known[0] != size:
                with open(path, 'rb') as file:
                    os.fsync(file.fileno())
                known = [size, _checksum(path, size) or 0]
            mark[key] = known
        self._synced = mark
        return mark

    def fits(self, mark: Mark) -> bool:
        present = self.files()
        return all(key in present and _checksum(present[key], size) == checksum
                   for key, (size, checksum) in mark.items())

    def restore(self, source: Journal, mark: Mark) -> None:
        """Become what `source`, which may be this log, was at a mark that fits it."""
        for key, (size, _) in mark.items():
            original, path = source.file(key), self.file(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            # A work dir that was copied with links shares its files with the original.
            if original != path or path.is_symlink() or path.stat().st_nlink > 1:
                _copy_start(original, path, size)
            elif path.stat().st_size > size:
                os.truncate(path, size)
        self._keep_only(mark)

    def keep_whole(self) -> None:
        self.restore(self, self.mark())

    def replace(self, sources: list[Path], rows: Iterable[bytes]) -> None:
        key = self.key_for_joined(sources)
        self.file(key).parent.mkdir(parents=True, exist_ok=True)
        with files.renaming(self.file(key)) as partial, open(partial, 'wb') as file:
            file.writelines(rows)
            file.flush()
            os.fsync(file.fileno())
        self._keep_only([key])

    def _keep_only(self, keys: Iterable[str]) -> None:
        self._synced = {}
        for key in self.files().keys() - set(keys):
            self.file(key).unlink()


def join(launches: list[Callable[[Moment], Iterable[Row]]], limit: Moment) -> Iterator[bytes]:
    """The rows up to `limit`, from launches in order.

    `launch(moment)` reads one, and may give a stretch of rows that all lie before `moment` as one.
    A launch takes over from all before it at its first row. A row with no moment goes with the one
    before it; at the head of a launch it is a header, of which the first is kept.
    """
    starts = [next((moment for moment, _ in read((0, 0)) if moment and moment != SOME_VALIDATION),
                   None) for read in launches]
    last: Moment | None = None
    for number, (read, start) in enumerate(zip(launches, starts)):
        end = min(filter(None, starts[number + 1:]), default=None)
        if start and end and start > end:
            continue
        header: list[bytes] | None = []
        repeating = last is not None and last[1] == 1
        for moment, data in read(min(end or limit, limit)):
            if moment is None:
                if header is None:
                    yield data
                else:
                    header.append(data)
                continue
            if moment == SOME_VALIDATION:
                if repeating:  # the launch before was killed after this validation
                    continue
                moment = (last[0] if last else 0, 1)
            if end and moment >= end:
                break
            if moment > limit:
                return
            if last is None:
                yield from header or ()
            header, repeating, last = None, False, moment
            yield data
