"""`run_logs.json`: where each branch keeps its logs, and its ids with the trackers."""
from __future__ import annotations

import itertools
import os
import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..base import files, shapes, side_files
from ..run import ResumeError

FORMAT = 1
FILE_NAME = 'run_logs.json'


def _is_path(value: Any) -> bool:
    try:
        return isinstance(value, str) and b'\0' not in os.fsencode(value) and value != ''
    except UnicodeError:
        return False


def _is_name(value: Any) -> bool:
    """Whether it can be a part of a file's name."""
    return value == '' or (_is_path(value) and os.sep not in value and len(value) <= 64)


_SHAPE = {
    'format': range(1, FORMAT + 1), 'home?': _is_path, 'copy?': _is_name,
    'records': [{'name': _is_name, 'line': shapes.COUNT, 'id': _is_name, 'saved': bool,
                 'paths': {str: _is_path}, 'borrowed?': {str: _is_path}, 'trackers': {str: str},
                 'opened?': shapes.number}]}


def _token() -> str:
    return uuid.uuid4().hex[:8]


@dataclass
class Record:
    """The logs and tracker runs of one branch, over all of its launches."""

    name: str  # stands where the stack puts a launch's timestamp
    line: int
    id: str = field(default_factory=_token)
    # Until a checkpoint is saved, a start from the beginning is this record's own, and no new one.
    saved: bool = False
    paths: dict[str, str] = field(default_factory=dict)  # of each log
    # Logs outside the work dir that another run, such as a copy's original, may write. Only read.
    borrowed: dict[str, str] = field(default_factory=dict)
    trackers: dict[str, str] = field(default_factory=dict)  # run ids
    opened: float = 0  # when a launch last took it up


class Records:
    """The records of one work dir. Only the holder of its lock may call `write`."""

    def __init__(self, work_dir: Path, warn: side_files.Warn | None = None) -> None:
        self.work_dir = work_dir
        self.path = work_dir / FILE_NAME
        self._warn = warn
        self._damage: side_files.DamagedFileError | None = None
        stored = self._read()
        self.all = [Record(**{key.name: each[key.name] for key in fields(Record)
                              if key.name in each}) for each in stored.get('records', ())]
        # In a copied work dir, an ending for names that sets it apart from all other copies.
        self.copy: str = stored.get('copy', '')
        self.home = os.path.realpath(work_dir)
        self._old_home = stored.get('home', self.home)
        self._old_inode = stored.get('inode')

    def _read(self) -> dict[str, Any]:
        try:
            return side_files.read(self.path, _SHAPE, FORMAT) or {}
        except side_files.NewerFormatError as error:
            raise ResumeError(f'{error}. Upgrade mm_trainhooks, or move the file away.') from None
        except side_files.DamagedFileError as error:
            self._damage = error  # it may be another run's file, so only `write` moves it
        except OSError:
            pass
        return {}

    def write(self) -> None:
        if self._damage is not None:
            side_files.set_aside(self._damage, 'Training does not depend on it, but the logs may '
                                 'go on in new files.', self._warn)
            self._damage = None
        files.write_json(self.path, {
            'format': FORMAT, 'home': self.home, 'inode': self.work_dir.stat().st_ino,
            'copy': self.copy, 'records': list(map(asdict, self.all))}, durable=True)

    def part_from_original(self) -> str | None:
        """If this work dir is a copy, let go of all that it shares, and say where it came from."""
        if not self._is_copy():
            return None
        self.copy = f'_copy_{_token()}'
        for record in self.all:
            record.trackers.clear()
            for log in self.outside(record):
                record.borrowed[log] = record.paths.pop(log)
        return self._old_home

    def outside(self, record: Record) -> dict[str, str]:
        """Returns the paths that neither move nor vanish with the work dir."""
        return {log: path for log, path in record.paths.items()
                if not files.is_inside(self.work_dir / path, self.work_dir)}

    def _is_copy(self) -> bool:
        """A folder keeps its inode when it is renamed, or mounted under another name."""
        if self._old_home == self.home:
            return False
        if os.path.exists(os.path.join(self._old_home, FILE_NAME)) and not os.path.samefile(
                self._old_home, self.home):
            return True  # a snapshot has the inode of its original
        return self._old_inode != self.work_dir.stat().st_ino

    def with_id(self, record_id: str | None) -> Record | None:
        return next((record for record in self.all if record.id == record_id), None)

    def latest_of(self, line: int) -> Record | None:
        return next((record for record in reversed(self.all) if record.line == line), None)

    def add(self, line: int) -> Record:
        names = (f'run_{number}' if number > 1 else 'run' for number in itertools.count(1))
        used = {record.name for record in self.all}
        used.update(name.partition('.log.json')[0] for name in os.listdir(self.work_dir))
        self.all.append(Record(next(name for name in names if name not in used), line))
        return self.all[-1]

    def where(self, record: Record, log: str) -> Path | None:
        path = record.paths.get(log) or record.borrowed.get(log)
        return None if path is None else self.work_dir / path
