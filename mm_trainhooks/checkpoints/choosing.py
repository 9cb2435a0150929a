"""Decides which checkpoint a launch goes on from. Runs on rank 0."""
from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterable

from ..arguments import is_url
from ..run import Checkpoint, ResumeError
from . import format
from .catalog import Catalog, Entry
from .format import Line
from .reading import UnusableCheckpointError

IN_MEMORY = 'the state in memory'
_MOVING_LINKS = ('latest.pth', format.LATEST_LINK)


@dataclass
class Choice:
    line: Line
    path: str | None = None
    reason: str = ''
    explicit: bool = False
    new_line: bool = False
    checkpoint: Checkpoint | None = None


class Chooser:
    """`read(path)` gives a checkpoint fit to resume from, or raises UnusableCheckpointError."""

    def __init__(self, catalog: Catalog, work_dir: Path, read: Callable[[str], Checkpoint],
                 warn: Callable[[str], None]) -> None:
        self._catalog = catalog
        self._work_dir = work_dir
        self._read = read
        self._warn = warn

    def from_scratch(self) -> Choice:
        return Choice(self._catalog.next_line())

    def newest(self) -> Choice:
        line = self._catalog.current_line()
        if not self._catalog:
            return Choice(line)
        paths = [str(entry.path) for entry in self._catalog.along(line)]
        if line.start_path and self._absolute(line.start_path).is_file():
            paths.append(str(self._absolute(line.start_path)))
        path, checkpoint = self._first_usable(self._catalog, paths)
        return Choice(line, path, 'it is the newest usable checkpoint of this run',
                      checkpoint=checkpoint)

    def named(self, given: str) -> Choice:
        """For `--resume PATH`."""
        line = self._catalog.current_line()
        key = given if is_url(given) else self._relative(given)
        local = None if is_url(given) else self._absolute(key)
        folders = [folder.resolve() for folder in self._catalog.folders]
        if local is not None and (local.resolve() in folders or (
                local.name in _MOVING_LINKS and local.parent.resolve() in folders)):
            if not self._catalog:
                raise ResumeError(f'Asked to resume from {given}, where there is no checkpoint.')
            # Trainers' --auto-resume passes latest.pth, which nobody has asked for by name.
            return replace(self.newest(), explicit=local.name != 'latest.pth')
        if key == line.start_path:
            return self._past_start(given)

        if local is not None and local.is_dir():
            path, checkpoint = self.newest_in(local)
        elif local is not None and not local.exists():
            raise ResumeError(f'Asked to resume from {given}, which does not exist.')
        else:
            path = str(local or given)
            checkpoint = self._read(path)
        fingerprint = format.fingerprint(checkpoint['meta'])
        if fingerprint == line.start_fingerprint:
            return self._past_start(given)
        if self._is_tip(line, fingerprint):
            line, new_line = replace(line, start_path=key, start_fingerprint=fingerprint), False
        else:
            line, new_line = self._catalog.next_line(key, fingerprint), True
        return Choice(line, path, 'it was asked for', True, new_line, checkpoint)

    def newest_in(self, folder: Path) -> tuple[str, Checkpoint]:
        catalog = Catalog({folder: ()})
        return self._first_usable(
            catalog, [str(entry.path) for entry in catalog.along(catalog.current_line())])

    def already_loaded(self, meta: dict[str, Any]) -> Choice:
        """For a runner that was resumed by hand, from a path that we never saw."""
        line = self._catalog.current_line()
        for entry in (*self._catalog.along(line), *self._catalog.entries):
            if entry.meta.get('iter') == meta['iter'] and not entry.path.name.startswith('best_'):
                return self.named(str(entry.path))
        start = f'the state loaded at iteration {meta["iter"]}'
        if start == line.start_fingerprint:
            return self._past_start(start)
        return Choice(self._catalog.next_line(None, start), IN_MEMORY,
                      'it was loaded before training began', True, True)

    def _is_tip(self, line: Line, fingerprint: str) -> bool:
        entries: list[Entry] = self._catalog.along(line)
        return bool(entries) and entries[0].fingerprint == fingerprint

    def _past_start(self, given: str) -> Choice:
        return replace(self.newest(), explicit=True,
                       reason=f'this run started from {given} and has got this far since')

    def _first_usable(self, catalog: Catalog, paths: Iterable[str]) -> tuple[str, Checkpoint]:
        problems = list(catalog.unreadable)
        for problem in problems:
            self._warn(f'Skipping a checkpoint, and leaving it in place. {problem}')
        for path in paths:
            try:
                return path, self._read(path)
            except UnusableCheckpointError as problem:
                problems.append(problem)
                self._warn(f'Skipping a checkpoint, and leaving it in place. {problem}')
        where = ' or '.join(map(str, catalog.folders))
        if not catalog:
            raise ResumeError(f'There is no checkpoint in {where}.')
        raise ResumeError('\n  '.join([
            f'No checkpoint in {where} is usable. To start over, move these files away.',
            *map(str, problems)]))

    def _relative(self, given: str) -> str:
        """Relative if it lies in the work dir, which may move."""
        path = Path(os.path.abspath(os.path.expanduser(given)))
        return str(path.relative_to(self._work_dir) if self._work_dir in path.parents else path)

    def _absolute(self, key: str) -> Path:
        return self._work_dir / key
