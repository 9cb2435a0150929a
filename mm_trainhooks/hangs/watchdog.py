"""Notices that a trainer has stopped making progress, from a process of its own.

A thread would not do: compiled ops can block while they hold the GIL.
"""
from __future__ import annotations

import contextlib
import faulthandler
import math
import mmap
import os
import signal
import struct
import tempfile
import time
import traceback
from typing import Callable, NamedTuple

from ..base import forking
from ..base.process import STOP_SIGNALS

_DUMP_SIGNAL = signal.SIGURG  # ignored by default, so a late one does no harm
_TICK_SECONDS = 0.1
_SHARED = struct.Struct('<qqd24s')


class Progress(NamedTuple):
    iteration: int  # completed
    moves: int  # since that iteration ended; of two ranks, the one with fewer is behind
    timeout: float
    phase: str


class Watchdog:
    """`on_hang(progress, stacks)` is called in the watching process, which then kills this one.

    That also happens early if this rank is idle and `called_upon()`, for another rank's report.
    """

    def __init__(self, on_hang: Callable[[Progress, str], None],
                 called_upon: Callable[[], bool]) -> None:
        self._on_hang = on_hang
        self._called_upon = called_upon
        self._shared = mmap.mmap(-1, _SHARED.size)
        self.note(0, 0, math.inf, 'starting')
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        faulthandler.register(_DUMP_SIGNAL, self._stacks, all_threads=True)
        self._trainer = os.getpid()
        forking.wait_until_safe()
        self._watcher = os.fork()
        if not self._watcher:
            try:
                self._watch()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)

    def note(self, iteration: int, moves: int, timeout: float, phase: str) -> None:
        _SHARED.pack_into(self._shared, 0, iteration, moves, timeout, phase.encode())

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._watcher, signal.SIGKILL)
            os.waitpid(self._watcher, 0)
        faulthandler.unregister(_DUMP_SIGNAL)
        self._stacks.close()

    def _read(self) -> Progress:
        iteration, moves, timeout, phase = _SHARED.unpack_from(self._shared)
        return Progress(iteration, moves, timeout, phase.rstrip(b'\0').decode(errors='replace'))

    def _watch(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler is for the trainer
        last, idle_ticks = self._read(), 0
        while os.getppid() == self._trainer:
            time.sleep(_TICK_SECONDS)
            now = self._read()
            # Ticks, not the clock: time in which the whole job was frozen doesn't count.
            idle_ticks = idle_ticks + 1 if now == last else 0
            last = now
            if idle_ticks * _TICK_SECONDS > now.timeout or (
                    idle_ticks % 10 == 9 and self._called_upon()):
                try:
                    self._on_hang(now, self._dump_stacks())
                finally:
                    if os.getppid() == self._trainer:
                        os.kill(self._trainer, signal.SIGKILL)
                return

    def _dump_stacks(self) -> str:
        os.kill(self._trainer, _DUMP_SIGNAL)
        descriptor, size = self._stacks.fileno(), 0
        for _ in range(30):
            time.sleep(_TICK_SECONDS)
            before, size = size, os.fstat(descriptor).st_size
            if size and size == before:
                break
        return os.pread(descriptor, size, 0).decode(errors='replace') or (
            'No stacks: the process takes no signals. It is stopped, or stuck in the kernel.\n')
