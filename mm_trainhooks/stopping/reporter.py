"""Keeps `status.json` true, and listens for requests from `mm-trainhooks`."""
from __future__ import annotations

import threading
import time
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ..base import files
from ..checkpoints.lock import FolderLock
from ..run.events import Listener, Step
from ..run.protocol import Run
from . import status
from .control import ControlThread
from .requests import Requests

_MOST_RESUMES = 50  # `status.json` has to fit into one block of a full disk


class Reporter(Listener):
    """Rank 0 only, and only while it holds the work dir's lock."""

    def __init__(self, run: Run, requests: Requests, launch_id: str,
                 folder_lock: FolderLock) -> None:
        self._run = run
        self._folder_lock = folder_lock
        self._lock = threading.Lock()  # the heartbeat comes from another thread
        self._fields = {**status.of_new_launch(run.work_dir, launch_id, run.warn),
                        'locked': folder_lock.supported}
        self.fields = MappingProxyType(self._fields)  # changed only by `note` and `update`
        self._training = False
        # The pace counts from the end of this launch's first step, which includes starting up.
        self._step_ended: float | None = None
        self._steps, self._step_seconds = 0, 0.0
        self._validation_began = 0.0
        self._control = ControlThread(run.work_dir, launch_id, requests, self._heartbeat)
        run.listen(self)

    def _heartbeat(self, **fields: Any) -> None:
        # Under NCCL this rank may wait for a failed one until it is killed, and never raise.
        self.update(**fields, **status.first_failure(self._run.work_dir, self.fields['launch_id']))

    def training_begins(self, checkpoint: Path | None) -> None:
        self._training, start = True, self._run.position.iter
        earlier = [each for each in self.fields.get('resumed_at', ()) if each < start]
        self.note(resumed_at=[*earlier, start][-_MOST_RESUMES:] if start else [])
        if not start:  # what is carried over may be another run's
            self.note(seconds_per_iter=0, all_validation_seconds=0)
        self.update(checkpoint=self.relative(checkpoint), max_iters=self._run.max_iters,
                    max_epochs=self._run.max_epochs, world_size=self._run.ranks.size)

    def on_step_end(self, run: Run, step: Step) -> None:
        before, self._step_ended = self._step_ended, time.monotonic()
        if before is not None:
            self._steps += 1
            self._step_seconds += self._step_ended - before
            # Validations are spread over the whole run, since one may come early in a launch.
            self.note(seconds_per_iter=self._step_seconds / self._steps
                      + self.fields.get('all_validation_seconds', 0) / run.position.iter)

    def on_validation_begin(self, run: Run) -> None:
        self._validation_began = time.monotonic()

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        seconds = time.monotonic() - self._validation_began
        if self._step_ended is not None:
            self._step_ended += seconds
        self.note(all_validation_seconds=self.fields.get('all_validation_seconds', 0) + seconds)

    def relative(self, path: Path | None) -> str | None:
        return None if path is None else files.relative(path, self._run.work_dir)

    def note(self, **fields: Any) -> None:
        """They are written with the next update."""
        with self._lock:
            self._fields.update(fields)

    def update(self, **fields: Any) -> None:
        if self._training:
            fields.update(self._run.position._asdict())
        with self._lock:
            self._fields.update(self._run.status_fields.copy(), **fields, updated=time.time())
            if not self._folder_lock.still_held():
                return  # the file is now another job's
            try:
                status.write(self._run.work_dir, self._fields)
            except OSError as error:  # a full disk must not end training
                self._run.warn_once('status', f'status.json could not be written: {error}')

    def close(self) -> None:
        self._control.close()
