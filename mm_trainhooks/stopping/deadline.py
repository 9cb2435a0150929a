"""Stops a job early enough to save before its time is up."""
from __future__ import annotations

import time
from collections import deque

_EXIT_SECONDS = 2  # for the interpreter to shut down


class Deadline:
    def __init__(self) -> None:
        self.end: float | None = None
        self.reason = ''
        self._recent_steps: deque[float] = deque([0.0], maxlen=20)

    def tighten(self, end: float | None, reason: str) -> None:
        if end is not None and (self.end is None or end < self.end):
            self.end, self.reason = end, reason

    def note_step(self, seconds: float) -> None:
        self._recent_steps.append(seconds)

    @property
    def step_seconds(self) -> float:
        """The longest of the recent steps."""
        return max(self._recent_steps)

    def near(self, steps_to_stop: int, save_seconds: float, other_seconds: float = 0) -> bool:
        """Whether this is the last chance, if stopping takes this many steps and a save."""
        if self.end is None:
            return False
        # The second save is one that may be in flight; the rest of the factor is for bad luck.
        needed = steps_to_stop * self.step_seconds + 2.5 * save_seconds + other_seconds
        return time.time() + needed + _EXIT_SECONDS >= self.end
