"""`status.json`: what became of a run. torchrun hides exit codes, so scripts read this."""
from __future__ import annotations

import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from ..base import files

STATUS_NAME = 'status.json'
FORMAT = 1
HEARTBEAT_SECONDS = 5
_CARRIED = ('closing', 'launches_without_progress', 'save_seconds', 'validation_seconds')


def read(work_dir: Path) -> dict[str, Any]:
    return files.read_json(work_dir / STATUS_NAME)


class Status:
    """Rank 0's. `update` may be called from any thread."""

    def __init__(self, work_dir: Path) -> None:
        self._path = work_dir / STATUS_NAME
        self._lock = threading.Lock()
        self.previous = read(work_dir)
        self.fields: dict[str, Any] = {
            'format': FORMAT, 'state': 'running', 'iter': self.previous.get('iter', 0),
            'reason': None, 'checkpoint': self.previous.get('checkpoint'),
            'launches': self.previous.get('launches', 0) + 1, 'launch_id': uuid.uuid4().hex,
            'host': socket.gethostname(), 'pid': os.getpid(), 'started': time.time(),
            **{key: self.previous[key] for key in _CARRIED if key in self.previous}}

    def update(self, **fields: Any) -> OSError | None:
        """Returns a failure to write: a full disk must not end training."""
        with self._lock:
            self.fields.update(fields, updated=time.time())
            try:
                files.write_json(self._path, self.fields)
            except OSError as error:
                return error
        return None
