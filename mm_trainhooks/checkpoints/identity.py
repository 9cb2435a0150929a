"""`run_id.json`: which run a work dir is, and which run a folder outside it belongs to."""
from __future__ import annotations

import contextlib
import json
import os
import re
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..base import files, shapes, side_files
from ..run import ResumeError
from . import rank_state
from .catalog import Catalog, Entry
from .lock import is_locked

NAME = 'run_id.json'
FORMAT = 1
_SHAPE = {'format': shapes.POSITIVE, 'run': str, 'copy': str, 'home': str, 'config': str,
          'folder': str, 'line': shapes.COUNT}


def _token() -> str:
    return uuid.uuid4().hex[:8]


@dataclass
class Identity:
    home: str  # the real path of the work dir
    run: str = field(default_factory=_token)  # every checkpoint has it
    copy: str = field(default_factory=_token)  # a copy of the work dir gets another
    config: str = ''  # a digest of the latest launch's
    folder: str = '.'  # where that launch kept its resume checkpoints
    line: int = 0

    @classmethod
    def read(cls, folder: Path) -> Identity | None:
        try:
            stored = side_files.read(folder / NAME, _SHAPE, FORMAT)
        except side_files.DamagedFileError as error:
            raise ResumeError(f'{error}. It says whose checkpoints lie there. If they are this '
                              "run's, delete it, and it is written anew.") from None
        except side_files.NewerFormatError as error:
            raise ResumeError(f'{error}. Upgrade mm_trainhooks.') from None
        return cls(**{key: stored[key] for key in _SHAPE if key != 'format'}) if stored else None

    @classmethod
    def peek(cls, folder: Path) -> Identity | None:
        """For another run's file, whose faults are not ours to report."""
        with contextlib.suppress(ResumeError, OSError):
            return cls.read(folder)
        return None

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / NAME, {'format': FORMAT, **asdict(self)}, durable=True)

    def write_first(self, folder: Path) -> bool:
        """Of the jobs of a sweep that start together, one gets the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with open(folder / NAME, 'x') as file:
                json.dump({'format': FORMAT, **asdict(self)}, file, indent=2)
        except FileExistsError:
            return False
        return True

    def also_lives_in(self, home: str) -> bool:
        other = Identity.peek(Path(home))
        return other is not None and other.copy == self.copy and not os.path.samefile(
            home, self.home)

    def is_training(self) -> bool:
        return is_locked(Path(self.home))


def newest_in(folder: Path, templates: list[str]) -> Entry | None:
    catalog = Catalog({folder: templates})
    return next(iter(catalog.along(catalog.current_line())), None)


def home_of(entry: Entry) -> str | None:
    """The work dir in which a checkpoint was written, if it says."""
    with contextlib.suppress(ResumeError, KeyError, ValueError):
        if entry.stamp and isinstance(entry.stamp.ranks, (str, list)):
            stored = rank_state.StoredRanks(entry.stamp.ranks, str(entry.path))
            return str(stored.parts(0)['logs']['value']['home'])
    config = str(entry.meta.get('cfg') or entry.meta.get('config'))
    named = re.search(r"^work_dir ?= ?'(.+)'$", config, re.MULTILINE)
    return os.path.realpath(named[1]) if named else None
