"""Keeps `status.json` true, and listens for requests from `mm-trainhooks`."""
from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from ..run.protocol import Run
from .control import ControlThread
from .requests import Requests
from .status import Status


class Reporter:
    """Rank 0 only, and only while it holds the work dir's lock."""

    def __init__(self, run: Run, requests: Requests) -> None:
        self._run = run
        self._status = Status(run.work_dir)
        self.fields = self._status.fields
        # Counted up front, so that a launch that is killed counts too; a save resets it.
        self.fields['launches_without_progress'] = self.fields.get(
            'launches_without_progress', 0) + 1
        self._began: tuple[float, int] | None = None
        self._warned = False
        self._control = ControlThread(run.work_dir, self.fields['launch_id'], requests, self.update)

    def training_begins(self, checkpoint: Path | None) -> None:
        self._began = time.monotonic(), self._run.position.iter
        self.update(checkpoint=self.relative(checkpoint), max_iters=self._run.max_iters,
                    max_epochs=self._run.max_epochs, world_size=self._run.ranks.size)

    def relative(self, path: Path | None) -> str | None:
        if path is None:
            return None
        work_dir = self._run.work_dir
        return str(path.relative_to(work_dir) if work_dir in path.parents else path)

    def update(self, **fields: Any) -> None:
        if self._began is not None:
            position = self._run.position
            fields.update(position._asdict())
            if position.iter > self._began[1]:
                fields['seconds_per_iter'] = (
                    (time.monotonic() - self._began[0]) / (position.iter - self._began[1]))
        error = self._status.update(**fields)
        if error is not None and not self._warned:
            self._warned = True
            self._run.logger.warning('status.json could not be written: %s', error)

    def close(self) -> None:
        self._control.close()
