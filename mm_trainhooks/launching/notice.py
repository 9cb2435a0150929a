"""The file by which `run --work-dir` answers `status` and `stop` while no job can."""
from __future__ import annotations

import contextlib
import time
import uuid
from pathlib import Path
from typing import Any

from ..base import files, shapes, side_files
from ..base.arguments import UsageError
from ..checkpoints.lock import SILENT_SECONDS
from ..stopping import status
from ..stopping.requests import Request
from .processes import Process

STARTING = 'starting'
NAME = '.mm_trainhooks.run'
_REQUEST_NAME = '.mm_trainhooks.run.request'
_SHAPE = {'id': str, 'state': str, 'reason': str, 'after': str, 'updated': shapes.number,
          'place': str, 'pid': int, 'born': str}


class Notice:
    def __init__(self, work_dir: Path) -> None:
        self.work_dir = work_dir
        self._fields: dict[str, Any] = {'id': uuid.uuid4().hex, **Process.current()._asdict()}
        try:
            work_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f'--work-dir {work_dir} cannot be used: {error.strerror}') from None

    def _write(self, **fields: Any) -> None:
        self._fields.update(fields, updated=time.time())
        with contextlib.suppress(OSError):  # a full disk must not end the restarts
            files.write_json(self.work_dir / NAME, self._fields)

    def launch_begins(self) -> None:
        self._write(state=STARTING, reason='', after=_launch_id(self.work_dir))

    def take_request(self) -> Request | None:
        """Returns what `stop` has asked for since the last call. Also keeps the heartbeat."""
        if time.time() - self._fields['updated'] >= status.HEARTBEAT_SECONDS:
            self._write()
        path = self.work_dir / _REQUEST_NAME
        message = side_files.read_or_empty(path)
        if message.get('id') != self._fields['id']:
            return None
        with contextlib.suppress(OSError):
            path.unlink()
        return Request.CANCEL if message.get('cancel') else Request.PAUSE

    def close(self, state: str | None, reason: str) -> None:
        """The file stays only if it has something to say that no job has said."""
        if state is not None and _launch_id(self.work_dir) == self._fields.get('after'):
            self._write(state=state, reason=reason)
        else:
            with contextlib.suppress(OSError):
                (self.work_dir / NAME).unlink()


def _launch_id(work_dir: Path) -> str:
    return status.read(work_dir).get('launch_id', '')


def _read(work_dir: Path) -> dict[str, Any]:
    fields = side_files.read_or_empty(work_dir / NAME, _SHAPE)
    if fields.get('state') == STARTING:
        process = Process(*(fields[name] for name in Process._fields))
        if not (process.is_alive if process.is_local
                else time.time() - fields['updated'] < SILENT_SECONDS):
            fields.update(state='failed', reason='mm-trainhooks run was killed, or its node died')
    return fields


def status_fields(work_dir: Path) -> dict[str, Any]:
    """Returns the state and the reason that `run` gave, unless a job has reported since."""
    fields = _read(work_dir)
    if fields.get('after') != _launch_id(work_dir):
        return {}
    return {'state': fields['state'], 'reason': fields['reason'] or None, 'requeued': False}


def send(work_dir: Path, request: Request) -> bool:
    """Asks the `run` of this work dir to stop or cancel. Returns False if there is none."""
    fields = _read(work_dir)
    if fields.get('state') != STARTING:
        return False
    files.write_json(work_dir / _REQUEST_NAME,
                     {'id': fields['id'], 'cancel': request is Request.CANCEL})
    return True
