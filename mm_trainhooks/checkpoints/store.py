"""Writes checkpoints: temporary name, fsync, rename, then link, then prune."""
from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, BinaryIO, Callable

import torch

from ..base import files
from ..run import ResumeError
from ..run.events import Position
from ..run.state import Checkpoint
from . import format
from .catalog import Entry
from .format import Line
from .reading import UnusableCheckpointError
from .rewind import Rewind


class _Sink:
    """torch reports a failed write as "unexpected pos"; this keeps the real error."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        # Raising into torch 1.x aborts the process when its writer is destroyed.
        if self.error is None:
            try:
                return files.write_all(self._file, data)
            except OSError as error:
                self.error = error
        return memoryview(data).nbytes

    def flush(self) -> None: ...


def write(checkpoint: Checkpoint, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as file:
        sink = _Sink(file)
        torch.save(checkpoint, sink)  # type: ignore[arg-type]
        if sink.error is not None:
            raise sink.error


def duplicate(source: Path, target: Path) -> None:
    """A hard link where possible. That is safe because files are replaced, never rewritten."""
    try:
        with files.renaming(target) as partial:
            os.link(source, partial)
        files.sync_folder(target.parent)
    except OSError:
        files.copy(source, target)


class Store:
    """The resume checkpoints in one folder."""

    def __init__(self, folder: Path, keep: int, note_latest: Callable[[Path], None],
                 warn: Callable[[str], None]) -> None:
        self.folder = folder
        self._keep = keep
        self._warn = warn
        self._note_latest = note_latest
        # Files that failed verification are kept, and don't count towards `keep`.
        self.damaged: set[Path] = set()
        self.rewind = Rewind()

    def save(self, checkpoint: Checkpoint, position: Position, line: Line,
             spare: Path | None) -> Path:
        """`spare` is the file that the user named, which is never pruned."""
        path = self.folder / format.file_name(position)
        if path.exists():
            self._make_room(path, line)
        write(checkpoint, path)
        try:
            self.point_at(path)
            self._prune(line, path, spare, position.iter)
        except (OSError, ResumeError) as error:
            self._warn(f'{path.name} is saved, but tidying up after it failed: {error}')
        return path

    def _make_room(self, path: Path, line: Line) -> None:
        """Names are positions, so a damaged file or one of another line may have this name."""
        suffix = 'damaged'
        if path not in self.damaged:
            with contextlib.suppress(UnusableCheckpointError):
                other = Entry.read(path).line
                if other is not None and other.number == line.number:
                    return
                suffix = 'other' if other is None else f'line{other.number}'
        os.replace(path, path.with_name(f'{path.name}.{suffix}'))
        self.damaged.discard(path)

    def point_at(self, path: Path) -> None:
        files.replace_link(self.folder / format.LATEST_LINK, path.name)
        self._note_latest(path)

    def _prune(self, line: Line, newest: Path, spare: Path | None, now: int) -> None:
        older = []
        for path in self.folder.iterdir():
            if format.RESUME_NAME.fullmatch(path.name) and path not in {newest, *self.damaged}:
                try:
                    entry = Entry.read(path)
                except UnusableCheckpointError:
                    continue
                if entry.ours and entry.line and entry.line.number == line.number:
                    older.append(entry)
        older.sort(key=lambda entry: entry.recency(line), reverse=True)
        usable = [entry for entry in older if not entry.is_outdated(self.rewind)]
        kept = {spare, *(entry.path for entry in usable[:self._keep - 1]),
                *self.rewind.anchors(((entry.iter, entry.path) for entry in usable), now)}
        for entry in older:
            if entry.path not in kept:
                entry.path.unlink(missing_ok=True)
