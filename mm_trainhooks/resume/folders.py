"""Finds out which run a launch belongs to, and which folders are that run's to use."""
from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..base import files
from ..checkpoints import config_diff, format, store
from ..checkpoints.catalog import Catalog, Entry
from ..checkpoints.identity import Identity, home_of, newest_in
from ..run import ResumeError
from ..run.protocol import Run
from .locks import Locks
from .settings import Settings


class Claim(NamedTuple):
    identity: Identity
    folder: Path  # of the resume checkpoints
    searched: dict[Path, list[str]]  # all folders with checkpoints of this run, with templates


class Claimant:
    """For rank 0, once the work dir is locked. `status` is what the last launch said of itself."""

    def __init__(self, run: Run, status: dict[str, Any]) -> None:
        self._run, self._status, self._settings = run, status, run.shared(Settings)
        self._home = os.path.realpath(run.work_dir)
        self._stored = Identity.read(run.work_dir)
        self._config = config_diff.digest(run.config_text)
        self._outside = {folder: templates for folder, templates in {
            **({self._settings.folder: []} if self._settings.automatic else {}),
            **run.state.stock_folders}.items() if not files.is_inside(folder, run.work_dir)}

    def claim(self) -> Claim:
        run, settings = self._run, self._settings
        identity = self._identify()
        searched = {settings.folder: [], **run.state.stock_folders}
        for folder, templates in self._outside.items():
            if folder == settings.folder or self._take(folder, templates, identity):
                continue
            if settings.automatic:
                other = Identity.peek(folder)
                raise ResumeError(
                    f"The stack's own hooks would save to {folder}, where they would overwrite "
                    f'the checkpoints of another run{f", {other.home}" if other else ""}. Give '
                    'those hooks another out_dir, or give this work dir another last name, or '
                    'move that folder away.')
            del searched[folder]
        folder = settings.folder
        if folder in self._outside and not self._take(folder, [], identity):
            del searched[folder]
            folder = self._own_subfolder(folder, identity)
            searched = {folder: [], **searched}
        if settings.supervised:
            run.shared(Locks).take(folder)
        if settings.automatic:
            self._bring_along(identity, folder)
            identity.folder = '.' if folder == run.work_dir else files.relative(folder,
                                                                                run.work_dir)
        if (run.work_dir / format.MODEL_FOLDER).is_dir():
            searched[run.work_dir / format.MODEL_FOLDER] = [format.LAST_MODEL]
        return Claim(identity, folder, searched)

    def _identify(self) -> Identity:
        run, stored = self._run, self._stored
        marks = [Identity.peek(folder) for folder in self._places()]
        if stored is None:
            # The work dir may have been lost with its node, while `out_dir` has outlived it.
            stored = next((mark for mark in marks if mark and (mark.home, mark.config) == (
                self._home, self._config)), None)
        if stored is None:
            newest = newest_in(run.work_dir, run.state.stock_folders[run.work_dir])
            identity = Identity(self._home, config=self._config)
            identity.run = (newest and newest.stamp and newest.stamp.run) or identity.run
            return identity
        identity = replace(stored, home=self._home, config=self._config)
        homes = {mark.home for mark in marks if mark and mark.copy == stored.copy}
        if homes - {stored.home, self._home} or identity.also_lives_in(stored.home):
            identity.copy = Identity(self._home).copy
        return identity

    def _places(self) -> list[Path]:
        shared = self._settings.folder
        named = f'{self._run.work_dir.name}_'
        return [*self._outside, *(
            each for each in (sorted(shared.iterdir()) if shared in self._outside
                              and shared.is_dir() else ())
            if re.fullmatch(r'.+_[0-9a-f]{8}', each.name) and (
                each.name.endswith(self._stored.copy) if self._stored
                else each.name.startswith(named)))]

    def _take(self, folder: Path, templates: list[str], identity: Identity) -> bool:
        """Marks the folder as this run's, unless it is another's."""
        mark = Identity.peek(folder)
        if mark is not None and mark.copy == identity.copy:
            identity.write(folder)
            return True
        newest = newest_in(folder, templates)
        if mark is None:
            if newest is not None and not self._has_written(newest, identity):
                return False
            if newest is None and self._stored is None:
                return identity.write_first(folder)
            identity.write(folder)  # also over a mark that is damaged
            return True
        if newest is None and folder != self._settings.folder and (
                mark.home == self._home or not mark.is_training()):
            identity.write(folder)
            return True
        if mark.home == self._home and self._stored is None and newest is not None:
            self._run.warn(f'{folder} has the checkpoints of an earlier run in this work dir, with '
                           f'another config. To go on from them, resume from {folder} by name.')
        return False

    def _has_written(self, entry: Entry, identity: Identity) -> bool:
        """For a folder without a mark, as the stacks and earlier releases leave it."""
        work_dir = self._run.work_dir
        if entry.stamp and entry.stamp.run:
            return entry.stamp.run == identity.run
        home, pointer = home_of(entry), work_dir / 'last_checkpoint'
        if home == self._home:
            return True
        if self._stored is not None or (home is not None and os.path.isdir(home)):
            return False
        return bool(self._status) or pointer.is_file() or any(work_dir.glob('*.log.json'))

    def _own_subfolder(self, shared: Path, identity: Identity) -> Path:
        folder = next((each for each in self._places() if each.name.endswith(identity.copy)),
                      shared / f'{self._run.work_dir.name}_{identity.copy}')
        identity.write(folder)
        self._run.say(f'{shared} belongs to another run, so this one keeps its checkpoints in '
                      f'{folder}.')
        return folder

    def _bring_along(self, identity: Identity, folder: Path) -> None:
        """A copy of a work dir, or a run with another `out_dir`, gets its latest checkpoint."""
        work_dir, last = self._run.work_dir, self._status.get('checkpoint')
        if self._stored is None and not last:
            return
        before = work_dir / self._stored.folder if self._stored else (work_dir / str(last)).parent
        if before.resolve() in (folder.resolve(), work_dir.resolve()):
            return
        catalog = Catalog({before: ()}, run=identity.run)
        line = self._stored.line if self._stored else catalog.current_line().number
        entries = [entry for entry in catalog.along(format.Line(line)) if entry.ours]
        entries.sort(key=lambda entry: entry.path != work_dir / str(last))
        for entry in entries[:1]:
            store.Owner(identity.run, format.Line(line)).make_room(folder / entry.path.name)
            store.duplicate(entry.path, folder / entry.path.name)
