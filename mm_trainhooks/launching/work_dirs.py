"""Notices a script that can never resume: it picks a new work dir, or empties the old one."""
from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple, Sequence

from ..base import files, side_files
from ..stopping import status
from .attempt import say
from .channel import Note


class _Guarded(NamedTuple):
    """The newest checkpoint as a launch began."""

    work_dir: Path
    path: Path
    written: int | None
    link: Path


def _written(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return None


class WorkDirs:
    """Remembers, also from one `run` to the next, where the command left a run unfinished."""

    def __init__(self, words: Sequence[str], given: Path | None) -> None:
        key = json.dumps([os.getcwd(), os.environ.get('SLURM_ARRAY_TASK_ID'), *words])
        home = os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')
        self._path = Path(home, 'mm_trainhooks', hashlib.sha256(key.encode()).hexdigest()[:32])
        self._unfinished: str | None = side_files.read_or_empty(
            self._path, {'work_dir': str}).get('work_dir')
        self._given = given
        self._restarted = False
        self._guarded: _Guarded | None = None
        # Why another launch would start over. Only by what this `run` saw: between two, the user
        # may have changed the config.
        self.obstacle: str | None = None

    def launch_begins(self, inbox: str) -> None:
        """A hard link keeps the newest checkpoint until it is known that the script spares it."""
        folder = self._given or (self._unfinished and Path(self._unfinished))
        name = folder and status.read(folder).get('checkpoint')
        if folder and name and (folder / name).is_file():
            path, link = folder / name, Path(inbox, 'checkpoint')
            self._guarded = _Guarded(folder, path, _written(path), link)
            with contextlib.suppress(OSError):  # another file system
                os.link(path, link)

    def check(self, note: Note) -> None:
        if note.start is None:
            return
        if self._guarded and Path(note.work_dir).resolve() == self._guarded.work_dir.resolve():
            self.check_checkpoint(resumed=note.start > 0)
        if note.closed:
            return
        if self._given and not note.rank and Path(note.work_dir).resolve() != self._given.resolve():
            say(f'the job trains in {note.work_dir}, and not in --work-dir {self._given}. Give the '
                'same folder to both.')
            self._given = None
        if self._unfinished not in (None, note.work_dir) and note.start == 0 and note.resumes:
            say(f'nothing will resume: this command last trained in {self._unfinished}, and now '
                f'starts from iteration 0 in {note.work_dir}. If the script picks a new work dir '
                'in each launch, give it a fixed one, as with --work-dir or --run-dir.')
            if self._restarted:
                self.obstacle = 'each launch has a new work dir, and so would start over'
        self._unfinished = None

    def check_checkpoint(self, resumed: bool = False) -> None:
        """Call this after the script's start. A job that resumed may have pruned the file since."""
        guarded, self._guarded = self._guarded, None
        if guarded is None:
            return
        if not resumed and _written(guarded.path) != guarded.written:
            self.obstacle = 'the script empties its work dir, and so would start over'
            say(f'nothing will resume: the command deleted {guarded.path} as it started, and the '
                'next launch will delete the work of this one. Change the script so that it does '
                f'not empty {guarded.work_dir}.{_rescue(guarded)}')
        with contextlib.suppress(OSError):
            guarded.link.unlink()

    def left_unfinished(self, work_dir: str) -> None:
        self._unfinished, self._restarted = work_dir, True
        with contextlib.suppress(OSError):  # a home folder may be read-only on compute nodes
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(self._path, {'work_dir': work_dir})

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def _rescue(guarded: _Guarded) -> str:
    """Returns a sentence on where the deleted checkpoint is now, if it could be kept."""
    work_dir, checkpoint, _, link = guarded
    with contextlib.suppress(OSError):
        if link.exists():
            folder = tempfile.mkdtemp(prefix=f'{work_dir.name}_rescued_', dir=work_dir.parent)
            kept = link.rename(Path(folder, checkpoint.name))
            return f' That checkpoint was kept as {kept}; resume from it by name.'
    return ''
