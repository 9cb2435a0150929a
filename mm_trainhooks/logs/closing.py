"""Closes loggers and trackers, however a launch ends, without waiting long for any."""
from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterable

from ..run.events import Listener
from ..run.protocol import Run
from .async_sender import AsyncSender, cut_exit_short
from .tracker import Tracker

CLOSING_SECONDS = 5  # for all trackers together, at a suspension or a failure
EXIT_SECONDS = 2  # for Python's exit, after one of them did not answer
LAST_ROWS_SECONDS = 60  # for each call, when training is over


class LogCloser(Listener, ABC):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.trackers: list[Tracker] = []
        self._abandoned = False

    @abstractmethod
    def closers(self) -> dict[str, Callable[[], Any]]:
        """Returns, by name, a function that closes each logger that is not one of `trackers`."""

    def on_suspend(self, run: Run) -> None:
        """The checkpoint is on disk. Close all loggers, and wait only briefly for them."""
        if not self.run.ranks.is_main:
            return
        senders = []
        for name, close in self.closers().items():
            senders.append(AsyncSender(self.run, name))
            senders[-1].send(close)
        for tracker in self.trackers:
            tracker.suspend()
        self._abandoned = not self._wait_briefly(senders)
        for sender in senders:
            sender.close()

    def _wait_briefly(self, others: Iterable[AsyncSender] = ()) -> bool:
        seconds = CLOSING_SECONDS + max((each.extra_seconds for each in self.trackers), default=0)
        end = time.monotonic() + seconds
        late = [sender.name for sender in (*(each.sender for each in self.trackers), *others)
                if not sender.wait(max(end - time.monotonic(), 0))]
        if late:
            self.run.warn(f'Leaving without {" and ".join(late)}, which did not finish within '
                          f'{seconds} s and may miss the last rows.')
        return not late

    def on_end(self, run: Run) -> None:
        """The last checkpoint is on disk, and the stack closes its trackers as it always does."""
        while self.trackers:
            tracker = self.trackers[-1]
            if not tracker.sender.wait_while_it_moves(LAST_ROWS_SECONDS):
                run.warn(f'{tracker.name} has not answered for {LAST_ROWS_SECONDS} s, and misses '
                         'the last rows.')
            self._release(self.trackers.pop())

    def on_error(self, run: Run, error: BaseException) -> None:
        for tracker in self.trackers:
            tracker.fail()
        self._abandoned = not self._wait_briefly()

    def on_close(self, run: Run) -> None:
        if run.nothing_to_do:
            self.on_end(run)
        while self.trackers:
            self._release(self.trackers.pop())
        if self._abandoned:
            code = getattr(sys.exc_info()[1], 'code', None)
            cut_exit_short(code if isinstance(code, int) else 1, EXIT_SECONDS)

    @staticmethod
    def _release(tracker: Tracker) -> None:
        tracker.sender.close()
        tracker.patches.undo()
