"""Stops a job early enough to save before its time is up."""
from __future__ import annotations

import os
import time
from collections import deque
from pathlib import Path

_IMPORTED_AT = time.time()
_BOOTTIME = getattr(time, 'CLOCK_BOOTTIME', 7)  # Linux's number; conda's Python 3.8 lacks the name
_EXIT_SECONDS = 2  # for the interpreter to shut down


def process_start() -> float:
    """As a Unix time. Importing torch and building datasets can take minutes of a limit."""
    try:
        ticks = int(Path('/proc/self/stat').read_text().rpartition(')')[2].split()[19])
        age = time.clock_gettime(_BOOTTIME) - ticks / os.sysconf('SC_CLK_TCK')
    except (OSError, AttributeError):
        return _IMPORTED_AT
    # Some containers show a clock that doesn't match their /proc.
    return time.time() - age if age >= 0 else _IMPORTED_AT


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

    def near(self, steps_to_stop: int, save_seconds: float, other_seconds: float = 0) -> bool:
        """Whether this is the last chance, if stopping takes this many steps and a save."""
        if self.end is None:
            return False
        # The second save is one that may be in flight; the rest of the factor is for bad luck.
        needed = steps_to_stop * max(self._recent_steps) + 2.5 * save_seconds + other_seconds
        return time.time() + needed + _EXIT_SECONDS >= self.end
