"""The metrics of one validation, from their predictions to their scores. Rank 0 only."""
from __future__ import annotations

import signal
from typing import Any, Callable, ContextManager

from ..run.metrics import Metric, Scores
from . import objects
from .process import Failed, MetricProcess, Scored, Stored

_POLL_SECONDS = 0.1


class Computation:
    """Runs the metrics one after another, and gives one that is killed a second try."""

    def __init__(self, work: list[tuple[Metric, Any]], generators: dict[str, Any],
                 store: Callable[[], None] | None, as_then: Callable[[], ContextManager[Any]],
                 warn: Callable[[str], None]) -> None:
        self._waiting, self.generators = list(work), generators
        self._store, self._as_then, self._warn = store, as_then, warn
        self._process: MetricProcess | None = None
        self._second_try = False
        self.store_error: str | None = None
        self.seconds = 0.0
        self.scores: dict[int, Scores] = {}  # by the metric's place in `work`
        self.killed: list[tuple[Metric, str]] = []
        # For the trainer to compute: the place, the metric, its predictions and the reason.
        self.left: list[tuple[int, Metric, Any, str]] = []
        self._place = 0
        self._start()

    @property
    def storing(self) -> bool:
        return self._store is not None

    @property
    def done(self) -> bool:
        return not self._waiting

    def _start(self) -> None:
        while self._waiting and self._process is None:
            try:
                with self._as_then():
                    self._process = MetricProcess(self._waiting, self.generators, self._store)
            except OSError as error:
                self._fail(Failed(f'no process could be started for it ({error.strerror})'))

    def poll(self, seconds: float = 0) -> None:
        while self._process is not None:
            message = self._process.receive(seconds)
            if message is None:
                return
            if isinstance(message, Stored):
                self._store, self.store_error = None, message.error
            elif isinstance(message, Scored):
                self.scores[self._place], self.generators = message.scores, message.generators
                self.seconds += message.seconds
                metric, _ = self._next()
                objects.put_changes(metric.owner, message.changes)
            else:
                self.close()
                self._fail(message)
                self._start()
            seconds = 0
            if self.done:
                self.close()

    def _next(self) -> tuple[Metric, Any]:
        self._place, self._second_try = self._place + 1, False
        return self._waiting.pop(0)

    def _fail(self, failure: Failed) -> None:
        if self.storing:
            self._store, self.store_error = None, failure.reason
        if failure.signal in (signal.SIGKILL, signal.SIGTERM) and not self._second_try:
            self._second_try = True
            self._warn(f'{self._waiting[0][0].name} is tried once more, because {failure.reason}.')
        elif failure.signal == signal.SIGKILL:  # it would take the trainer with it
            self.killed.append((self._next()[0], failure.reason))
        else:
            self.left.append((self._place, *self._next(), failure.reason))

    def wait_until_stored(self) -> None:
        while self.storing and not self.done:
            self.poll(_POLL_SECONDS)

    def close_once_stored(self) -> None:
        try:
            self.wait_until_stored()
        finally:
            self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.close()
