"""Keeps `status.json` true, and listens for requests from `mm-trainhooks`."""
from __future__ import annotations

import threading
import time
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ..base import files
from ..checkpoints.lock import FolderLock
from ..run.protocol import Run
from . import status
from .control import ControlThread
from .requests import Requests


class Reporter:
    """Rank 0 only, and only while it holds the work dir's lock."""

    def __init__(self, run: Run, requests: Requests, launch_id: str,
                 folder_lock: FolderLock) -> None:
        self._run = run
        self._folder_lock = folder_lock
        self._lock = threading.Lock()  # the heartbeat comes from another thread
        self._fields = {**status.of_new_launch(run.work_dir, launch_id, run.warn),
                        'locked': folder_lock.supported}
        self.fields = MappingProxyType(self._fields)  # changed only by `note` and `update`
        self._began: tuple[float, int] | None = None
        self._control = ControlThread(run.work_dir, launch_id, requests, self._heartbeat)

    def _heartbeat(self, **fields: Any) -> None:
        # Under NCCL this rank may wait for a failed one until it is killed, and never raise.
        self.update(**fields, **status.first_failure(self._run.work_dir, self.fields['launch_id']))

    def training_begins(self, checkpoint: Path | None) -> None:
        self._began = time.monotonic(), self._run.position.iter
        self.update(checkpoint=self.relative(checkpoint), max_iters=self._run.max_iters,
                    max_epochs=self._run.max_epochs, world_size=self._run.ranks.size)

    def relative(self, path: Path | None) -> str | None:
        return None if path is None else files.relative(path, self._run.work_dir)

    def note(self, **fields: Any) -> None:
        """They are written with the next update."""
        with self._lock:
            self._fields.update(fields)

    def update(self, **fields: Any) -> None:
        if self._began is not None:
            position = self._run.position
            fields.update(position._asdict())
            if position.iter > self._began[1]:
                fields['seconds_per_iter'] = (
                    (time.monotonic() - self._began[0]) / (position.iter - self._began[1]))
        with self._lock:
            self._fields.update(fields, updated=time.time())
            if not self._folder_lock.still_held():
                return  # the file is now another job's
            try:
                status.write(self._run.work_dir, self._fields)
            except OSError as error:  # a full disk must not end training
                self._run.warn_once('status', f'status.json could not be written: {error}')

    def close(self) -> None:
        self._control.close()
