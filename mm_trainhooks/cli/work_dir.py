"""What the commands need to know about a work dir that some other process may be using."""
from __future__ import annotations

import os
import socket
import time
from pathlib import Path
from typing import Any

from ..base.arguments import UsageError
from ..checkpoints.lock import SILENT_SECONDS, is_locked
from ..launching import notice
from ..stopping import control, status
from ..stopping.requests import Request


def _is_alive(work_dir: Path, fields: dict[str, Any]) -> bool:
    if is_locked(work_dir):
        return True
    # Some file systems have no locks, or show them only on the node that holds them.
    unlocked_for_sure = fields.get('host') == socket.gethostname() and fields.get('locked')
    return not unlocked_for_sure and time.time() - fields.get('updated', 0) < SILENT_SECONDS


def has_status(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (status.STATUS_NAME, notice.NAME))


def read_status(work_dir: Path) -> dict[str, Any]:
    """Returns the fields of `status.json`, in which a job that died without a word is `failed`."""
    if not work_dir.is_dir():
        raise UsageError(f'{work_dir} is not a folder; give the work dir of a run')
    fields = status.read(work_dir)
    if not is_locked(work_dir) or fields.get('state') != 'running':
        fields.update(notice.status_fields(work_dir))
    if 'state' not in fields and (work_dir / status.STATUS_NAME).exists():
        raise UsageError(f'{work_dir / status.STATUS_NAME} is damaged or cannot be read. The '
                         'checkpoints do not depend on it, and the job writes it anew')
    if 'state' not in fields:
        raise UsageError(f'{work_dir} has no {status.STATUS_NAME}: no run with RecommendedHooks '
                         'or AutoResumeHook has started there. If the config has one of them, '
                         'check that no second custom_hooks replaces its list')
    fields = {'iter': 0, 'epoch': 0, 'launch_id': '', **fields}
    if fields['state'] == 'running' and not _is_alive(work_dir, fields):
        gone = 'the process is gone' + (status.if_disk_is_full(work_dir)
                                        or ': it was killed, or its node died')
        fields.update(status.first_failure(work_dir, fields['launch_id'])
                      or {'state': 'failed', 'reason': gone})
    return fields


def ask(work_dir: Path, request: Request) -> str:
    """Send a request to the running launch, and return its id."""
    fields = read_status(work_dir)
    try:
        if fields['state'] == 'running':
            control.send(work_dir, request, fields['launch_id'])
        elif (request is Request.PROFILE or fields['state'] in ('finished', 'cancelled')
              or not notice.send(work_dir, request)):
            raise UsageError(f'no job is running in {work_dir}: the run is {fields["state"]}')
    except OSError as error:
        raise UsageError(f'the request could not be written: {error}') from None
    return fields['launch_id']


def empty_folder(flag: str, path: Path) -> Path:
    """The folder is created if it is missing."""
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(f'{flag} {path} is not an empty folder')
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f'{flag} {path} cannot be used: {error.strerror}') from None
    return path
