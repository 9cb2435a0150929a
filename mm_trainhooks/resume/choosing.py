"""Decides which checkpoint a launch goes on from. """
from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Iterable

from ..base import files
from ..base.arguments import is_url
from ..base.text import name_some
from ..checkpoints import format
from ..checkpoints.catalog import Catalog, Entry
from ..checkpoints.format import Line
from ..checkpoints.reading import UntrustedCheckpointError, UnusableCheckpointError
from ..checkpoints.weights import nonfinite, nonfinite_in
from ..run import ResumeError
from ..run.protocol import Run
from ..run.state import Checkpoint
from .settings import Settings

IN_MEMORY = 'the state in memory'
_BY_DESIGN = '_mm_trainhooks_infinite'
_MOVING_LINKS = ('latest.pth', format.LATEST_LINK)


@dataclass
class Choice:
    line: Line
    path: str | None = None
    reason: str = ''
    explicit: bool = False
    new_line: bool = False
    checkpoint: Checkpoint | None = None
    # Only rank 0 needs these: files that failed a check, and fingerprints of those with no stamp.
    damaged: set[Path] = field(default_factory=set)
    unstamped: list[str] = field(default_factory=list)


def choose(run: Run, settings: Settings) -> Choice:
    """Every rank calls. Rank 0 decides and checks the file; then each reads it for itself."""
    loaded = run.state.already_loaded()
    read: list[Checkpoint | None] = []

    def decide() -> Choice:
        folders = {settings.folder: [], **run.state.stock_folders}
        if (run.work_dir / format.MODEL_FOLDER).is_dir():
            folders[run.work_dir / format.MODEL_FOLDER] = [format.LAST_MODEL]
        catalog = Catalog(folders, settings.rewind)
        chooser = Chooser(catalog, run.work_dir, functools.partial(_read_resumable, run), run.warn)
        choice = _as_asked(run, chooser, loaded, settings.automatic)
        read.append(choice.checkpoint)
        return replace(choice, checkpoint=None, damaged=chooser.damaged,
                       unstamped=catalog.unstamped())

    choice = run.ranks.decide(decide)
    if choice.path == IN_MEMORY:
        choice.checkpoint = loaded
    elif choice.path:
        choice.checkpoint = read[0] if read else run.read_checkpoint(choice.path, verify=False)
    return choice


def infinite_by_design(run: Run) -> set[str]:
    """Masks and the like, as they were before this runner first trained."""
    if _BY_DESIGN not in vars(run.runner):
        weights, parameters = run.model.state_dict(), dict(run.model.named_parameters())
        setattr(run.runner, _BY_DESIGN, {name for name in nonfinite(weights) if not (
            name in parameters and weights[name].isnan().any())})
    return getattr(run.runner, _BY_DESIGN)


def _as_asked(run: Run, chooser: Chooser, loaded: Checkpoint | None, automatic: bool) -> Choice:
    asked, path = run.state.requested
    if run.left_off == 'suspended' or (run.left_off and automatic):
        choice = chooser.newest()
        if choice.path is None:
            raise ResumeError('Training failed earlier, which may have left this runner half '
                              'updated, and there is no checkpoint. Build a new runner.')
        return choice
    if loaded is not None:
        names = nonfinite_in(loaded, infinite_by_design(run))
        if names:
            raise ResumeError(f'This runner has diverged, so it cannot train on. Not finite: '
                              f'{name_some(names)}. Build a new runner, which goes on from the '
                              'last sound checkpoint, and lower the learning rate.')
        if run.left_off:
            run.warn('Training failed earlier, perhaps after an update that is now repeated.')
        return chooser.already_loaded(loaded['meta'])
    if asked and path:
        return chooser.named(path)
    return chooser.newest() if asked or automatic else chooser.from_scratch()


def _read_resumable(run: Run, path: str) -> Checkpoint:
    checkpoint = run.read_checkpoint(path)
    if 'iter' not in (checkpoint.get('meta') or {}) or 'state_dict' not in checkpoint:
        raise UnusableCheckpointError(path, 'it holds no position; use it as load_from')
    if 'optimizer' not in checkpoint and run.optimizers:
        raise UnusableCheckpointError(path, 'it has no optimizer state')
    names = nonfinite_in(checkpoint, infinite_by_design(run))
    if names:
        raise UnusableCheckpointError(path, f'its weights are not finite: {name_some(names)}')
    return checkpoint


class Chooser:
    """`read(path)` gives a checkpoint fit to resume from, or raises UnusableCheckpointError."""

    def __init__(self, catalog: Catalog, work_dir: Path, read: Callable[[str], Checkpoint],
                 warn: Callable[[str], None]) -> None:
        self._catalog = catalog
        self._work_dir = work_dir
        self._read = read
        self._warn = warn
        self.damaged = {Path(problem.args[0]) for problem in catalog.unreadable}

    def from_scratch(self) -> Choice:
        return Choice(self._catalog.next_line())

    def newest(self) -> Choice:
        line = self._catalog.current_line()
        if not self._catalog:
            return Choice(line)
        paths = [str(entry.path) for entry in self._catalog.along(line)]
        if line.start_path and (self._work_dir / line.start_path).is_file():
            paths.append(str(self._work_dir / line.start_path))
        if not paths and any(entry.is_outdated(self._catalog.rewind)
                             for entry in self._catalog.entries):
            raise ResumeError('Every checkpoint has trained an iteration that recovery.json passes '
                              'over. Remove that entry, or copy the file to a new work dir.')
        path, checkpoint = self._first_usable(self._catalog, paths)
        return Choice(line, path, 'it is the newest usable checkpoint of this run',
                      checkpoint=checkpoint)

    def named(self, given: str) -> Choice:
        """For `--resume PATH`."""
        line = self._catalog.current_line()
        key = given if is_url(given) else files.relative(
            Path(os.path.abspath(os.path.expanduser(given))), self._work_dir)
        local = None if is_url(given) else self._work_dir / key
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
        refusals = []
        for path in paths:
            try:
                return path, self._read(path)
            except UnusableCheckpointError as problem:
                problems.append(problem)
                self.damaged.add(Path(path))
                self._warn(f'Skipping a checkpoint, and leaving it in place. {problem}')
            except UntrustedCheckpointError as refusal:
                if not any(str(entry.path) == path and entry.stamp and not entry.ours
                           for entry in catalog.entries):
                    raise
                refusals.append(refusal)  # the stack pickled some object in this very run
                self._warn(f'Skipping a checkpoint, and leaving it in place. {refusal}')
        if refusals:
            raise refusals[0]
        where = ' or '.join(map(str, catalog.folders))
        if not catalog:
            raise ResumeError(f'There is no checkpoint in {where}.')
        raise ResumeError('\n  '.join([
            f'No checkpoint in {where} is usable. To start over, move these files away.',
            *map(str, problems)]))
