"""The saves that nobody waits for: by the clock, by the count, and before each validation."""
from __future__ import annotations

import time

from ..base.arguments import describe_duration
from ..run.protocol import Run
from .resumer import Resumer
from .saver import Saver
from .settings import Settings


class PeriodicSaves:
    def __init__(self, run: Run, saver: Saver) -> None:
        self._run, self._saver = run, saver
        self._settings, self._resumer = run.shared(Settings), run.shared(Resumer)
        self._owed = self._resumer.choice.new_line  # a new branch is saved at its start
        self._restart()

    def _restart(self) -> None:
        self._iteration, self._time = self._run.position.iter, time.monotonic()

    def wants_a_save(self) -> bool:
        """Whether rank 0 has a reason to save that the other ranks cannot know."""
        seconds, now = self._settings.save_seconds, time.monotonic()
        due = self._resumer.stock_file_lacks_state or (
            seconds is not None and now - self._time >= seconds)
        if due:
            self._time, self._resumer.stock_file_lacks_state = now, False
        return due

    def save_if_due(self, agreed: bool) -> None:
        """Every rank calls, at a safe point. `agreed` says that one of them has asked for it."""
        run, every = self._run, self._settings.save_iterations
        if agreed or self._owed or (run.validation_pending and self._settings.automatic) or (
                every is not None and run.position.iter // every > self._iteration // every):
            self._owed = False
            self._saver.save_in_background()
            self._restart()

    def describe(self) -> str:
        settings = self._settings
        every = (f'every {settings.save_iterations} iterations, ' if settings.save_iterations
                 else f'every {describe_duration(settings.save_seconds)}, '
                 if settings.save_seconds else '')
        return (f'saves {every}before each validation and at the end, to {settings.folder}, '
                f'keeping {settings.keep}')
