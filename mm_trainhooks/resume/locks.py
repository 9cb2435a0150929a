"""Holds the locks on a run's folders for as long as the launch lasts."""
from __future__ import annotations

from pathlib import Path

from ..base import files
from ..checkpoints.lock import FolderInUseError, FolderLock
from ..run.events import Listener
from ..run.protocol import Run


class Locks(Listener):
    """Only rank 0 holds any. The first is the work dir's."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.held: list[FolderLock] = []

    def take(self, folder: Path) -> None:
        """Also clears away what killed writes have left there."""
        folder = folder.resolve()
        if any(lock.path.parent == folder for lock in self.held):
            return
        self.held.append(FolderLock(folder, self._run.warn))
        if self.held[-1].supported:
            files.remove_partials(folder)
        else:
            self._run.warn(f'{folder} is on a file system without locks, so nothing prevents a '
                           'second job from using it.')

    def check(self) -> None:
        for lock in self.held:
            if lock.lost:
                raise FolderInUseError(f'Another job has taken over {lock.path}, so this one ends.')

    def confirm(self) -> None:
        """As `check`, but it asks the file system, which is too slow for every step."""
        for lock in self.held:
            lock.still_held()
        self.check()

    def on_close(self, run: Run) -> None:
        while self.held:
            self.held.pop().release()
