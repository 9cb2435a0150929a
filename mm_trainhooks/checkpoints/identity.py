"""`run_id.json`: which run a work dir is, and which run a folder outside it belongs to."""
from __future__ import annotations

import contextlib
import itertools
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
_MOST_NEIGHBOURS = 5000
_SHAPE = {'format': shapes.POSITIVE, 'run': str, 'copy': str, 'home': str, 'config': str,
          'folder': str, 'outside': [str], 'line': shapes.COUNT, 'launches': shapes.COUNT,
          'is_mark': bool}


def _token() -> str:
    return uuid.uuid4().hex[:8]


@dataclass
class Identity:
    home: str  # the real path of the work dir
    run: str = field(default_factory=_token)  # every checkpoint has it
    copy: str = field(default_factory=_token)  # a copy of the work dir gets another
    config: str = ''  # a digest of the latest launch's
    folder: str = '.'  # where that launch kept its resume checkpoints
    outside: list[str] = field(default_factory=list)  # the folders that it has used elsewhere
    line: int = 0
    launches: int = 0
    is_mark: bool = False  # of a folder outside the work dir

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
        """Reads another run's file, whose faults are not ours to report."""
        with contextlib.suppress(ResumeError, OSError):
            return cls.read(folder)
        return None

    def _stored_in(self, folder: Path) -> dict[str, object]:
        return {'format': FORMAT, **asdict(self), 'is_mark': os.path.realpath(folder) != self.home}

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / NAME, self._stored_in(folder), durable=True)

    def write_first(self, folder: Path) -> bool:
        """Of the jobs of a sweep that start together, one gets the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with open(folder / NAME, 'x') as file:
                json.dump(self._stored_in(folder), file, indent=2)
        except FileExistsError:
            return False
        return True

    def lives_in(self, folder: Path) -> bool:
        other = Identity.peek(folder)
        return other is not None and other.copy == self.copy

    def was_renamed(self) -> bool:
        """Whether its work dir lies beside its old place, as after `mv run run_old`."""
        with contextlib.suppress(OSError):
            beside = itertools.islice(Path(self.home).parent.iterdir(), _MOST_NEIGHBOURS)
            return any(other and other.copy == self.copy and not other.is_mark
                       for other in map(Identity.peek, beside))
        return False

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
