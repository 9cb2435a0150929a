"""Runs one write at a time beside training."""
from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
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
        self._pool = ThreadPoolExecutor(1, 'mm_trainhooks-writer')
        self._write: Future[Outcome] | None = None

    def start(self, job: Callable[[], Any]) -> None:
        self.wait()
        self._write = self._pool.submit(attempt, job)

    def poll(self) -> None:
        if self._write is not None and self._write.done():
            self.wait()

    def wait(self) -> None:
        if self._write is not None:
            outcome, self._write = self._write.result(), None
            self._report(outcome)

    def close(self) -> None:
        with self._pool:
            self.wait()
