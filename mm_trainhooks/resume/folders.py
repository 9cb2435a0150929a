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
from ..checkpoints.identity import NAME, Identity, home_of, newest_in
from ..run import ResumeError
from ..run.protocol import Run
from .locks import Locks
from .settings import Settings


class Claim(NamedTuple):
    identity: Identity
    folder: Path  # of the resume checkpoints
    searched: dict[Path, list[str]]  # all folders with checkpoints of this run, with templates


class Claimant:
    """Rank 0 uses this once the work dir is locked. `status` is that of the last launch."""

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
        earlier = self._earlier_folders(identity)
        latest = self._latest_elsewhere(identity)
        self._refuse_to_start_over(identity, earlier, latest)
        identity.launches += 1
        if self._stored is not None:
            identity.write(run.work_dir)  # first, so that no mark is ever ahead of it
        folder, searched = settings.folder, {settings.folder: [], **run.state.stock_folders}
        for each, templates in self._outside.items():
            if not self._take(each, templates, identity):
                del searched[each]
                if each in run.state.stock_folders:
                    self._refuse_to_overwrite(each)
                else:
                    folder = self._own_subfolder(each, identity)
        searched = {folder: [], **dict.fromkeys(earlier, run.state.stock_folders[run.work_dir]),
                    **searched}
        if settings.supervised:
            run.shared(Locks).take(folder)
        if settings.automatic:
            if latest is not None and latest.path.parent.resolve() != folder.resolve():
                target = folder / latest.path.name
                store.Owner(identity.run, latest.line or format.Branch()).make_room(target)
                store.duplicate(latest.path, target)
            identity.folder = '.' if folder == run.work_dir else files.relative(folder,
                                                                                run.work_dir)
        identity.outside = [str(each) for each in searched if each != folder and (
            each in earlier or each in self._outside)]
        if (run.work_dir / format.MODEL_FOLDER).is_dir():
            searched[run.work_dir / format.MODEL_FOLDER] = [format.LAST_MODEL]
        return Claim(identity, folder, searched)

    def _identify(self) -> Identity:
        run, stored = self._run, self._stored
        marks = list(filter(None, map(Identity.peek, self._places())))
        if stored is None:
            for mark in marks:
                if mark.home == self._home and not mark.was_renamed() and (
                        mark.config == self._config or run.state.requested[0]):
                    run.warn(f'{run.work_dir} has lost its files. This launch goes on with the run '
                             'that it held, whose checkpoints lie outside it.')
                    return replace(mark, config=self._config)
            newest = newest_in(run.work_dir, run.state.stock_folders[run.work_dir])
            identity = Identity(self._home, config=self._config)
            identity.run = (newest and newest.stamp and newest.stamp.run) or identity.run
            return identity
        identity = replace(stored, home=self._home, config=self._config)
        # A copy knows itself by its original, or by a launch that it has not made.
        if (stored.lives_in(Path(stored.home)) and not os.path.samefile(stored.home, self._home)
            ) or any(mark.copy == stored.copy and mark.launches > stored.launches
                     and mark.home != self._home for mark in marks):
            identity.copy = Identity(self._home).copy
        return identity

    def _earlier_folders(self, identity: Identity) -> list[Path]:
        """Where the stack's hooks saved before their `out_dir` or the work dir's name changed."""
        if self._stored is not None:
            return [folder for folder in map(Path, self._stored.outside)
                    if identity.lives_in(folder)]
        pointer = self._run.work_dir / 'last_checkpoint'
        folder = Path(pointer.read_text(errors='replace').strip()).parent if (
            pointer.is_file()) else self._run.work_dir
        newest = None if files.is_inside(folder, self._run.work_dir) or Identity.peek(
            folder) else newest_in(folder, [])
        # A copy's pointer leads into the work dir of its original.
        own = newest and not newest.ours and self._has_written(newest, identity)
        return [folder] if own else []

    def _last_folder(self) -> Path | None:
        """That of the last launch's resume checkpoints, if it lies outside the work dir."""
        work_dir, last = self._run.work_dir, self._status.get('checkpoint')
        folder = work_dir / (self._stored.folder if self._stored else os.path.dirname(last or ''))
        return None if folder.resolve() == work_dir.resolve() else folder

    def _latest_elsewhere(self, identity: Identity) -> Entry | None:
        """The checkpoint to take along, for a copy of a work dir or after an edit of `out_dir`."""
        before, stored = self._last_folder(), self._stored
        if before is None:
            return None
        catalog, mark = Catalog({before: ()}, run=identity.run), Identity.peek(before)
        line = format.Branch(stored.line) if stored else catalog.current_line()
        entries = [entry for entry in catalog.along(line) if entry.ours]
        if mark is None or mark.copy == identity.copy or (
                stored and (mark.copy, mark.launches) == (stored.copy, stored.launches)):
            return next(iter(entries), None)
        # The original has gone on since, and what it has trained is not this copy's.
        last = self._status.get('checkpoint')
        return next((entry for entry in entries if str(entry.path) == last), None)

    def _refuse_to_start_over(self, identity: Identity, earlier: list[Path],
                              latest: Entry | None) -> None:
        """Someone who empties the run's own folder means that. A folder that is away does not."""
        run, last = self._run, self._last_folder()
        if (not self._settings.automatic or self._stored is None or last is None or latest
                or not self._status.get('checkpoint') or run.state.requested[1]
                or files.is_inside(last, run.work_dir)
                or any(map(identity.lives_in, (last, *self._places())))
                or Catalog(dict.fromkeys((run.work_dir, run.work_dir / format.MODEL_FOLDER,
                                          *earlier), [format.LAST_MODEL]))):
            return
        raise ResumeError(
            f'This run last saved {self._status["checkpoint"]}, which is not there. Its folder may '
            'not be mounted, or this work dir is a copy whose original has gone on. To go on from '
            f'another file, resume from it by name. To start over, delete {run.work_dir / NAME}.')

    def _refuse_to_overwrite(self, folder: Path) -> None:
        if self._settings.automatic:
            other = Identity.peek(folder)
            whose = f', {other.home}' if other and other.home != self._home else ''
            raise ResumeError(
                f"The stack's own hooks would save to {folder}, where they would overwrite the "
                f'checkpoints of another run{whose}. Give those hooks another out_dir, or give '
                'this work dir another last name, or move that folder away.')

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
        is_stock = folder in self._run.state.stock_folders
        if mark.home == self._home and not mark.was_renamed():
            if newest is not None and self._stored is None:
                self._run.warn(f'{newest.path} is from an earlier run in this work dir, with '
                               'another config. To go on from it, resume from it by name.')
        elif newest is not None or (mark.home != self._home and mark.is_training()):
            return False
        if is_stock:  # its hooks save there in any case, and what they find is renamed
            identity.write(folder)
        return is_stock

    def _has_written(self, entry: Entry, identity: Identity) -> bool:
        """Judges a folder without a mark, as the stacks and earlier releases leave it."""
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
