"""What the run's hooks have asked of the shared machinery."""
from __future__ import annotations

from pathlib import Path
from typing import Callable

from ..checkpoints.rewind import Rewind
from ..run.protocol import Run


class Settings:
    def __init__(self, run: Run) -> None:
        self.folder: Path = run.work_dir
        self.supervised = False  # holds the lock, handles signals, saves on stopping
        self.automatic = False  # resumes unasked, saves unasked, requeues
        self.exact = False
        self.keep = 2
        self.rewind = Rewind()
        self.exit_code = 75
        self.cluster_interval = 50
        self.save_iterations: int | None = None
        self.save_seconds: float | None = None
        self.time_limit: float | None = None
        self.one_log = False
        self.carry = False
        self.forget: tuple[str, ...] = ()
        self.overlap = 0
        # What RecoveryHook has on record for an iteration, counted from 1, as text.
        self.incidents_at: Callable[[int], str] = lambda iteration: ''
