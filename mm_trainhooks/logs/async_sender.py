"""Makes the calls that may fail or hang, in order, so that the training thread never has to."""
from __future__ import annotations

import collections
import os
import threading
import time
from typing import Any, Callable

from ..run.protocol import Run

MOST_WAITING = 10_000


class AsyncSender:
    def __init__(self, run: Run, name: str, remedy: str = '') -> None:
        self._run, self.name, self._remedy = run, name, remedy
        self._waiting: collections.deque[Callable[[], Any]] = collections.deque()
        self._changed = threading.Condition()
        self._busy = self._closed = False
        self._moves = 0
        # A daemon, unlike an executor's threads, for which Python would wait at exit.
        threading.Thread(target=self._work, name=f'mm_trainhooks-{name}', daemon=True).start()

    def send(self, call: Callable[[], Any]) -> None:
        with self._changed:
            if len(self._waiting) >= MOST_WAITING:
                self._waiting.popleft()
                self._run.warn_once(f'{self.name} is behind', f'{self.name} is {MOST_WAITING} rows '
                                    'behind, so it will miss the oldest. Training goes on.')
            self._waiting.append(call)
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self.note_move()
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                call, self._busy = self._waiting.popleft(), True
            try:
                call()
            except Exception as error:
                kind = type(error).__name__
                self._run.warn_once(f'{self.name} {kind}', f'{self.name} failed, and misses what '
                                    f'it was sent. Training is not affected. {self._remedy}{kind}: '
                                    f'{error}')

    def note_move(self) -> None:
        """A long call shows with this that it does not hang."""
        self._moves += 1

    def wait(self, seconds: float) -> bool:
        """Whether all that was sent is done within this time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting and not self._busy, seconds)

    def wait_while_it_moves(self, seconds: float) -> bool:
        """Works like `wait`, but gives up only once no call has been made for this time."""
        while True:
            before = self._moves
            if self.wait(seconds):
                return True
            if self._moves == before:
                return False

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def cut_exit_short(code: int, seconds: float) -> None:
    """A tracker that hangs would hang again in its `atexit` handler."""
    def watch() -> None:
        threading.main_thread().join()  # returns when the interpreter begins to shut down
        time.sleep(seconds)
        os._exit(code)

    threading.Thread(target=watch, name='mm_trainhooks-exit', daemon=True).start()
