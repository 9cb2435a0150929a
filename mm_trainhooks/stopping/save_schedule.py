"""When the periodic saves are due."""
from __future__ import annotations

import time

from ..base.arguments import describe_duration
from ..resume.settings import Settings


class SaveSchedule:
    def __init__(self, settings: Settings, iteration: int) -> None:
        self._settings = settings
        self.restart(iteration)

    def restart(self, iteration: int) -> None:
        self._iteration, self._time = iteration, time.monotonic()

    def take_due_by_clock(self) -> bool:
        """True once a period. Clocks differ, so one rank asks, and tells the others."""
        seconds, now = self._settings.save_seconds, time.monotonic()
        due = seconds is not None and now - self._time >= seconds
        if due:
            self._time = now
        return due

    def due_by_count(self, iteration: int) -> bool:
        """Alike on all ranks."""
        every = self._settings.save_iterations
        return every is not None and iteration // every > self._iteration // every

    def describe(self) -> str:
        settings = self._settings
        every = (f'every {settings.save_iterations} iterations, ' if settings.save_iterations
                 else f'every {describe_duration(settings.save_seconds)}, '
                 if settings.save_seconds else '')
        return (f'saves {every}before each validation and at the end, to {settings.folder}, '
                f'keeping {settings.keep}')
