"""Turns signals into requests, and outlives what else they end: a `tee`, a terminal."""
from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time
from typing import Any

from ..base import streams
from ..base.patching import Patches
from ..base.process import STOP_SIGNALS
from .requests import Request, Requests

_SECOND_CTRL_C_SECONDS = 1
_LINGER_SECONDS = 10
_CTRL_C_NOTICE = b'\nSaving, then stopping. Press Ctrl-C again to abort without saving.\n'


class SignalTrap:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._previous: dict[int, Any] = {}
        self._output = Patches()
        self._pid = os.getpid()
        self._first_ctrl_c: float | None = None
        self._linger_until: float | None = None

    def install(self) -> bool:
        """False outside the main thread, where Python cannot handle signals."""
        self._output.undo()
        streams.outlive_reader(self._output, any_error=True)
        if threading.current_thread() is not threading.main_thread():
            return False
        for number in STOP_SIGNALS:
            nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if number not in self._previous and not nohup:
                self._previous[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        return True

    @property
    def names(self) -> list[str]:
        """Names the signals that are handled, apart from Ctrl-C."""
        return [signal.Signals(number).name for number in self._previous if number != signal.SIGINT]

    def uninstall(self) -> None:
        if self._linger_until is None:
            self._output.undo()
        for number in list(self._previous):
            if self._linger_until is None or number == signal.SIGINT:
                self._restore(number)

    def linger(self) -> None:
        """After a suspension, repeats must not replace the exit status with death by signal.

        A caller that catches SystemExit and lives on gets its own handlers back a little later.
        """
        self._linger_until = time.monotonic() + _LINGER_SECONDS
        atexit.register(self._ignore_from_here_on)

    def _ignore_from_here_on(self) -> None:
        # Python resets its handlers to the default while it shuts down; SIG_IGN stays.
        for number in self._previous:
            signal.signal(number, signal.SIG_IGN)

    def _restore(self, number: int) -> None:
        previous = self._previous.pop(number)
        if signal.getsignal(number) == self._handle:
            signal.signal(number, previous)

    def _handle(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        expired = self._linger_until is not None and now > self._linger_until
        if expired or os.getpid() != self._pid:
            # A forked child, as in a metric's process pool, must still die when it is told to.
            signal.signal(number, self._previous.get(number, signal.SIG_DFL))
            signal.raise_signal(number)
        elif number != signal.SIGINT:
            self._requests.add(Request.PREEMPT, signal.Signals(number).name)
        elif self._first_ctrl_c is None:
            self._first_ctrl_c = now
            self._requests.add(Request.INTERRUPT, 'Ctrl-C')
            with contextlib.suppress(OSError):
                os.write(2, _CTRL_C_NOTICE)
        elif now - self._first_ctrl_c >= _SECOND_CTRL_C_SECONDS:
            raise KeyboardInterrupt
