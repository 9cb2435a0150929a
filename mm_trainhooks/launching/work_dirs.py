"""Notices a script that picks a new work dir whenever it starts, and so can never resume."""
from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Sequence

from ..base import files
from .attempt import say
from .channel import Note


class WorkDirs:
    """Remembers, also from one `run` to the next, where the command left a run unfinished."""

    def __init__(self, words: Sequence[str]) -> None:
        key = json.dumps([os.getcwd(), os.environ.get('SLURM_ARRAY_TASK_ID'), *words])
        home = os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')
        self._path = Path(home, 'mm_trainhooks', hashlib.sha256(key.encode()).hexdigest()[:32])
        self._unfinished: str | None = files.read_json(self._path).get('work_dir')
        self._restarted = False
        # Only by what this `run` saw: between two, the user may have changed the config.
        self.wander = False

    def check(self, note: Note) -> None:
        if note.work_dir == self._unfinished or (note.start and not note.closed):
            self._unfinished = None
        elif self._unfinished and note.start == 0 and note.resumes and not note.closed:
            say(f'nothing will resume: this command last trained in {self._unfinished}, and now '
                f'starts from iteration 0 in {note.work_dir}. If the script picks a new work dir '
                'in each launch, give it a fixed one, as with --work-dir or --run-dir.')
            self.wander, self._unfinished = self._restarted, None

    def left_unfinished(self, work_dir: str) -> None:
        self._unfinished, self._restarted = work_dir, True
        with contextlib.suppress(OSError):  # a home folder may be read-only on compute nodes
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(self._path, {'work_dir': work_dir})

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
