"""What `run` and its job tell each other. Both are of one version, so nothing has a format number.

The order goes down in the environment. Notes come up through a folder, since the trainers may be
behind `srun`, on other nodes or in containers.
"""
from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from ..base import files
from ..base.process import Process
from ..stopping import torchrun
from . import VARIABLE

START_VARIABLE = 'MM_TRAINHOOKS_RUN_START'  # so that `time_limit` spans the restarts
EXPORTED = ('PYTHONPATH', VARIABLE, START_VARIABLE, torchrun.TIMEOUT_VARIABLE)
_PREFIX = '.mm_trainhooks-run-'
_STARTUP = str(Path(__file__).absolute().with_name('startup'))


@dataclass
class Note:
    """All that one training process has said of itself."""

    process: Process
    rank: int
    work_dir: str
    earlier_launch: str | None  # the id in status.json before this launch could write there
    resumes: bool = False
    hang_timeout: float | None = None  # of its HangWatchdogHook
    set_up: bool = False  # its hooks run, and `work_dir` is the one that all ranks use
    began: float = field(default_factory=time.time)
    start: int | None = None  # the iteration that it trains from, once it does
    closed: bool = False
    exit_code: int | None = None  # of an end that is no crash
    error: str | None = None
    error_time: float = 0
    refused: bool = False  # the error would be the same in any launch


class Crash(NamedTuple):
    """An error that ended one of the command's Python processes, trainer or not."""

    pid: int
    error: str


@dataclass
class Order:
    hooks: str  # as typed after --hooks
    inbox: str
    launcher: Process

    @classmethod
    def received(cls) -> Order | None:
        try:
            hooks, inbox, launcher = json.loads(os.environ[VARIABLE])
        except (KeyError, TypeError, ValueError):
            return None
        return cls(hooks, inbox, Process(*launcher))

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get('PYTHONPATH')]))
        return {START_VARIABLE: repr(time.time()),
                torchrun.TIMEOUT_VARIABLE: str(torchrun.LONG_TIMEOUT_SECONDS),
                **os.environ, 'PYTHONPATH': path,
                VARIABLE: json.dumps([self.hooks, self.inbox, self.launcher])}

    def send(self, note: Note) -> None:
        name = f'{time.time_ns()}.{note.rank}.{note.process.pid}.json'
        files.write_json(Path(self.inbox, name), asdict(note))

    def take_notes(self) -> Iterator[Note]:
        """Returns the notes in the order in which they were sent."""
        for path in sorted(Path(self.inbox).glob('[0-9]*.json')):
            fields: dict[str, Any] = files.read_json(path)
            if fields:
                path.unlink(missing_ok=True)
                yield Note(**{**fields, 'process': Process(*fields['process'])})

    def take_crashes(self) -> list[Crash]:
        """As `startup/sitecustomize.py` wrote them, the earliest first."""
        crashes = []
        for path in sorted(Path(self.inbox).glob('crash.*')):
            with contextlib.suppress(OSError):
                crashes.append(Crash(int(path.suffix[1:]), path.read_text('utf-8', 'replace')))
                path.unlink()
        return crashes


@contextlib.contextmanager
def inbox() -> Iterator[str]:
    """It lies in the current folder if it can, because other nodes and containers see that."""
    try:
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=os.getcwd())
    except OSError:
        folder = tempfile.mkdtemp(prefix=_PREFIX)
    try:
        with contextlib.suppress(OSError):
            Path(folder, '.gitignore').write_text('*\n')
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
