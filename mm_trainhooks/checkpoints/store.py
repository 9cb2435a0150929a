"""Writes checkpoints: temporary name, fsync, rename, then link, then prune."""
from __future__ import annotations

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Callable, Sequence

import torch

from ..base import files
from ..run import ResumeError
from ..run.events import Position
from ..run.state import Checkpoint
from . import format
from .catalog import Entry, is_checkpoint_name
from .format import Branch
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


@dataclass
class Owner:
    """A branch of a run. All that writes or removes a checkpoint asks here first."""

    run: str
    line: Branch
    say: Callable[[str], None] = lambda message: None
    named: Sequence[Path] = ()  # by the config or the command
    # Files that failed verification are kept, and don't count towards `keep`.
    damaged: set[Path] = field(default_factory=set)
    # Raises if another job has taken the folder over. A save can stall for longer than that takes.
    confirm_locks: Callable[[], None] = lambda: None

    def _other_owner(self, path: Path) -> str | None:
        """A word for whose file this is, unless it is this branch's."""
        try:
            entry = Entry.read(path)
        except UnusableCheckpointError:
            return 'damaged'
        if path in self.damaged:
            return 'damaged'
        if entry.stamp is None or entry.line is None:
            ignored = entry.fingerprint in self.line.ignored or (
                self.line.number and not is_checkpoint_name(path.name))
            return 'other' if ignored else None
        if entry.stamp.run not in (None, self.run):
            return f'run_{entry.stamp.run}'
        return None if entry.line.number == self.line.number else f'line{entry.line.number}'

    def may_remove(self, path: Path) -> bool:
        self.confirm_locks()
        if not path.is_file() or path.suffix not in ('.pth', '.pt'):
            return True
        return self._other_owner(path) is None and not any(
            each.exists() and each.samefile(path) for each in self.named)

    def make_room(self, path: Path, suffix: str | None = None) -> None:
        """Names are positions, so a damaged file or one of another branch may have this name."""
        self.confirm_locks()
        if path.is_file() and not path.is_symlink():
            suffix = self._other_owner(path) or suffix
            if suffix is not None:
                names = (path.with_name(f'{path.name}.{suffix}{f".{count}" * (count > 1)}')
                         for count in itertools.count(1))
                aside = next(name for name in names if not os.path.lexists(name))
                os.replace(path, aside)
                self.damaged.discard(path)
                self.say(f'The earlier {path} is kept as {aside.name}.')

    def write(self, checkpoint: Checkpoint, path: Path, *copies: Path) -> None:
        self.make_room(path)
        write(checkpoint, path)
        for copy in copies:
            self.make_room(copy)
            duplicate(path, copy)


class Store:
    """The resume checkpoints in one folder."""

    def __init__(self, folder: Path, owner: Owner, keep: int, note_latest: Callable[[Path], None],
                 warn: Callable[[str], None]) -> None:
        self.folder = folder
        self._owner = owner
        self._keep = keep
        self._warn = warn
        self._note_latest = note_latest
        self.rewind = Rewind()

    def save(self, checkpoint: Checkpoint, position: Position) -> Path:
        path = self.folder / format.file_name(position)
        self._owner.write(checkpoint, path)
        try:
            self.point_at(path)
            self._prune(path, position.iter)
        except (OSError, ResumeError) as error:
            self._warn(f'{path.name} is saved, but tidying up after it failed: {error}')
        return path

    def point_at(self, path: Path) -> None:
        self._owner.confirm_locks()
        files.replace_link(self.folder / format.LATEST_LINK, path.name)
        self._note_latest(path)

    def _prune(self, newest: Path, now: int) -> None:
        older = [Entry.read(path) for path in self.folder.iterdir()
                 if format.RESUME_NAME.fullmatch(path.name) and path != newest
                 and self._owner.may_remove(path)]
        older = sorted((entry for entry in older if entry.ours), reverse=True,
                       key=lambda entry: entry.recency(self._owner.line))
        usable = [entry for entry in older if not entry.is_outdated(self.rewind)]
        kept = {*(entry.path for entry in usable[:self._keep - 1]),
                *self.rewind.anchors(((entry.iter, entry.path) for entry in usable), now)}
        for entry in older:
            if entry.path not in kept:
                entry.path.unlink(missing_ok=True)
