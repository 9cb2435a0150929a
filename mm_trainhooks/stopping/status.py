"""`status.json`: what became of a run. torchrun hides exit codes, so scripts read this."""
from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from ..base import files, side_files

STATUS_NAME = 'status.json'
FORMAT = 1
HEARTBEAT_SECONDS = 5
LOST_RANK = 'another rank is gone without a word'
WHY_LOST = 'it was killed, perhaps for lack of memory, or its node died'
_CARRIED = ('closing', 'save_seconds', 'validation_seconds', 'all_validation_seconds',
            'seconds_per_iter', 'resumed_at')
_KINDS: dict[str, Any] = {name: kind for kind, names in (
    ((str,), 'state reason checkpoint save_error launch_id host resume_check'),
    ((int,), 'iter epoch inner_iter max_iters max_epochs launches launches_without_progress pid '
             'world_size'),
    ((int, float), 'started updated deadline save_seconds validation_seconds seconds_per_iter '
                   'all_validation_seconds'),
    ((list,), 'resumed_at'),
    ((bool,), 'closing locked requeued wants_requeue relaunch asked_to_stop'))
    for name in names.split()}
_MAY_BE_NULL = ('reason', 'checkpoint', 'save_error', 'max_epochs', 'deadline', 'resume_check')
_LARGEST_NUMBER = 2 ** 63
_FULL_BELOW_BYTES = 1 << 20
_BLOCK_BYTES = 4096


def _is_sound(name: str, value: Any) -> bool:
    if name not in _KINDS or (value is None and name in _MAY_BE_NULL):
        return True
    if _KINDS[name] == (list,):
        return type(value) is list and all(_is_sound('iter', each) for each in value)
    return type(value) in _KINDS[name] and (isinstance(value, str) or 0 <= value < _LARGEST_NUMBER)


def read(work_dir: Path) -> dict[str, Any]:
    """A field that is damaged is left out: the file only reports, and must never stop a run."""
    return {name: value for name, value in files.read_json(work_dir / STATUS_NAME).items()
            if _is_sound(name, value)}


def write(work_dir: Path, fields: dict[str, Any]) -> None:
    """On a full disk there is no room for a new file, but the old one's block can be reused."""
    path = work_dir / STATUS_NAME
    try:
        files.write_json(path, fields)
    except OSError:
        if not path.exists():
            raise
        text, longest = json.dumps(fields), _BLOCK_BYTES
        while len(text) > _BLOCK_BYTES and longest > 100:
            longest //= 2
            text = json.dumps({name: value[:longest] if name in ('reason', 'save_error') and value
                               else value for name, value in fields.items()})
        with open(path, 'r+b', buffering=0) as file:
            files.write_all(file, text.encode().ljust(path.stat().st_size))


def if_disk_is_full(work_dir: Path) -> str:
    """A clause to add to a reason: a full disk shows as all sorts of errors, or as none."""
    with contextlib.suppress(OSError):
        disk = os.statvfs(work_dir)
        if (disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BELOW_BYTES) or (
                disk.f_files and not disk.f_favail):
            return '; the disk that holds the work dir is full'
    return ''


def failure_path(work_dir: Path, launch_id: str) -> Path:
    return work_dir / f'.mm_trainhooks.failure.{launch_id}'


def note_failure(work_dir: Path, launch_id: str, fields: dict[str, Any]) -> None:
    """Only the first note of a launch counts."""
    with contextlib.suppress(OSError), open(failure_path(work_dir, launch_id), 'x') as file:
        json.dump(fields, file)


def first_failure(work_dir: Path, launch_id: str) -> dict[str, Any]:
    """The fields that say how the first rank to fail did, if one of several has."""
    fields = {name: value for name, value in files.read_json(failure_path(work_dir, launch_id))
              .items() if _is_sound(name, value)}
    return {'state': 'failed', **fields} if fields.get('reason') else {}


def _take_over(work_dir: Path, warn: side_files.Warn | None) -> dict[str, Any]:
    """Returns the sound fields, and sets the file aside if it has any others."""
    previous = read(work_dir)
    shape = {'state': str, **{f'{name}?': functools.partial(_is_sound, name) for name in _KINDS}}
    try:
        side_files.read(work_dir / STATUS_NAME, shape)
    except side_files.DamagedFileError as error:
        side_files.set_aside(error, 'The checkpoints do not depend on it, and it is written anew.',
                             warn)
    except OSError:
        pass  # the first write reports it
    return previous


def of_new_launch(work_dir: Path, launch_id: str, warn: side_files.Warn | None = None
                  ) -> dict[str, Any]:
    """Only the holder of the work dir's lock may call."""
    previous = _take_over(work_dir, warn)
    return {
        'format': FORMAT, 'state': 'running', 'iter': previous.get('iter', 0), 'reason': None,
        'checkpoint': previous.get('checkpoint'), 'launches': previous.get('launches', 0) + 1,
        'launch_id': launch_id, 'host': socket.gethostname(), 'pid': os.getpid(),
        'started': time.time(), 'resume_check': None,
        **{key: previous[key] for key in _CARRIED if key in previous},
        # Counted up front, so that a launch that is killed counts too; a save resets it.
        'launches_without_progress': previous.get('launches_without_progress', 0) + 1}
