"""Trains a few iterations past a suspension's save, which the resume check then compares."""
from __future__ import annotations

import time

from ..resume.settings import Settings
from ..run.events import Position
from ..run.protocol import Run
from .deadline import Deadline

# Counted from before the save. Slurm and torchrun kill a job 30 s after their SIGTERM by default.
_SECONDS_AFTER_A_SIGNAL = 15


class Overlap:
    """Every rank makes the same calls."""

    def __init__(self, run: Run, deadline: Deadline) -> None:
        self._run, self._deadline = run, deadline
        settings = run.shared(Settings)
        self.steps = settings.overlap if settings.exact else 0
        self._saved: Position | None = None
        self._end = float('inf')
        self.under_way = False  # the save is written, and the iterations past it have begun

    def begin(self, hurried: bool) -> None:
        """Call before the save, since that takes its share of the time."""
        if self.steps:
            self._saved = self._run.position
            if hurried:
                self._end = time.monotonic() + _SECONDS_AFTER_A_SIGNAL

    def goes_on(self) -> bool:
        """At a safe point. Once it is False, the run stands at the position of its save again."""
        run, saved = self._run, self._saved
        if saved is None:
            return False
        trained = run.position.iter - saved.iter
        if trained < self.steps:
            obstacle = run.ranks.decide(self._obstacle)
            if obstacle is None:
                self.under_way = True
                return True
            run.say(f'The overlap ends after {trained} of {self.steps} iterations, because '
                    f'{obstacle}.')
        self.end()
        return False

    def end(self) -> None:
        if self._saved is not None:
            self._run.position = self._saved
        self._saved, self.under_way = None, False

    def _obstacle(self) -> str | None:
        run, deadline = self._run, self._deadline
        if run.validation_pending:
            return 'a validation comes next'
        if run.by_epoch and run.position.inner_iter >= len(run.loader):
            return 'the epoch ends'
        if run.position.iter + 1 >= run.max_iters:
            return 'the run would end'
        if deadline.near(1, 0) or time.monotonic() + deadline.step_seconds >= self._end:
            return 'there is no time for more'
        return None
