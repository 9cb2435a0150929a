"""`status.json`: what became of a run. torchrun hides exit codes, so scripts read this."""
from __future__ import annotations

import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any

from ..base import files

STATUS_NAME = 'status.json'
FORMAT = 1
HEARTBEAT_SECONDS = 5
_CARRIED = ('closing', 'save_seconds', 'validation_seconds')


def read(work_dir: Path) -> dict[str, Any]:
    return files.read_json(work_dir / STATUS_NAME)


def of_new_launch(work_dir: Path) -> dict[str, Any]:
    previous = read(work_dir)
    return {
        'format': FORMAT, 'state': 'running', 'iter': previous.get('iter', 0), 'reason': None,
        'checkpoint': previous.get('checkpoint'), 'launches': previous.get('launches', 0) + 1,
        'launch_id': uuid.uuid4().hex, 'host': socket.gethostname(), 'pid': os.getpid(),
        'started': time.time(), **{key: previous[key] for key in _CARRIED if key in previous},
        # Counted up front, so that a launch that is killed counts too; a save resets it.
        'launches_without_progress': previous.get('launches_without_progress', 0) + 1}
