"""Runs one write at a time beside training."""
from __future__ import annotations

import threading
import time
from typing import Any, Callable, NamedTuple


class Outcome(NamedTuple):
    result: Any
    error: Exception | None
    seconds: float


def attempt(job: Callable[[], Any]) -> Outcome:
    started = time.monotonic()
    try:
        return Outcome(job(), None, time.monotonic() - started)
    except Exception as error:
        return Outcome(None, error, time.monotonic() - started)


class BackgroundWriter:
    """`report` is called with each outcome from `poll` or `wait`, so in the training thread."""

    def __init__(self, report: Callable[[Outcome], None]) -> None:
        self._report = report
        self._thread: threading.Thread | None = None
        self._outcomes: list[Outcome] = []

    @property
    def busy(self) -> bool:
        return self._thread is not None

    def start(self, job: Callable[[], Any]) -> None:
        self.wait()
        self._thread = threading.Thread(target=lambda: self._outcomes.append(attempt(job)),
                                        name='mm_trainhooks-writer')
        self._thread.start()

    def poll(self) -> None:
        if self._outcomes:
            self.wait()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        while self._outcomes:
            self._report(self._outcomes.pop())
