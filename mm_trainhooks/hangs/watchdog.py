"""Notices that a trainer has stopped making progress, from a process of its own.

A thread would not do: compiled ops can block while they hold the GIL.
"""
from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import math
import mmap
import os
import signal
import struct
import tempfile
import time
import traceback
from pathlib import Path
from typing import Callable, NamedTuple

from ..base import forking
from ..base.arguments import describe_duration
from ..base.process import STOP_SIGNALS, descendants
from .startup import BUSY_FACTOR, Activity
from .workers import DUMP_SIGNAL, Worker, workers_of

_TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 0.5
_SHARED = struct.Struct('<qqd24s')
_NO_STACKS = 'No stacks: the process takes no signals. It is stopped, or stuck in the kernel.\n'


def _make_killable() -> int:
    """Returns a signal with which a child can end this process at once.

    Process 1 of a container gets only the signals that it handles, so SIGKILL is dropped. A
    handler in Python would need the GIL. C's `_exit` needs nothing, and takes the signal's number
    as the exit status.
    """
    if os.getpid() != 1:
        return signal.SIGKILL
    libc, number = ctypes.CDLL(None), signal.SIGRTMAX - 1
    libc.signal(number, libc['_exit'])
    return number


class Progress(NamedTuple):
    iteration: int  # completed
    moves: int  # since that iteration ended; of two ranks, the one with fewer is behind
    timeout: float
    phase: str


class Dump(NamedTuple):
    stacks: str  # of the trainer and of its loader workers
    stuck_workers: list[str]


class Startup:
    """Signs of life before the first iteration. A rank may wait for another that has work to do,
    so each shows its own by touching `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._activity = Activity()
        self._trainer = os.getpid()
        self._seen = 0

    def shows_life(self) -> bool:
        if not self._activity.is_due:
            return False
        worked = self._activity.seen({self._trainer, *descendants(self._trainer)} - {os.getpid()})
        seen = self._seen
        with contextlib.suppress(OSError):
            if worked:
                self.path.touch()
            with self.path.open('rb') as file:  # NFS may answer a bare `stat` from its cache
                self._seen = os.fstat(file.fileno()).st_mtime_ns
        return worked or seen != self._seen


class Watchdog:
    """`on_hang(progress, dump)` is called in the watching process, which then kills this one.

    That also happens early if this rank is idle and `called_upon()`, for another rank's report.
    If a standstill is allowed to outlast `alarm` seconds, `on_alarm` is called then, and nothing
    is killed. With `startup`, signs of life count as progress, for a limited time.
    """

    def __init__(self, on_hang: Callable[[Progress, Dump], None], called_upon: Callable[[], bool],
                 alarm: float, on_alarm: Callable[[Progress, Dump], None],
                 startup: Startup | None = None) -> None:
        self._startup = startup
        self._alarm = alarm
        self._on_alarm = on_alarm
        self._on_hang = on_hang
        self._called_upon = called_upon
        self._shared = mmap.mmap(-1, _SHARED.size)
        self.note(0, 0, math.inf, 'starting')
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        faulthandler.register(DUMP_SIGNAL, self._stacks, all_threads=True)
        self._trainer, self._kill_signal = os.getpid(), _make_killable()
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
        faulthandler.unregister(DUMP_SIGNAL)
        self._stacks.close()

    def _read(self) -> Progress:
        iteration, moves, timeout, phase = _SHARED.unpack_from(self._shared)
        return Progress(iteration, moves, timeout, phase.rstrip(b'\0').decode(errors='replace'))

    def _watch(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler is for the trainer
        last, idle, glances, clock = self._read(), 0.0, 0, time.monotonic()
        watched = 0.0
        while os.getppid() == self._trainer:
            time.sleep(_TICK_SECONDS)
            now, earlier, clock = self._read(), clock, time.monotonic()
            # A tick counts for little more than itself: the whole job may have been frozen in it.
            was_idle, tick = idle, min(clock - earlier, _LONGEST_TICK_SECONDS)
            idle, glances = (idle + tick, glances + 1) if now == last else (0, 0)
            last, watched = now, watched + tick
            if self._startup and watched > BUSY_FACTOR * now.timeout:
                now, idle = now._replace(timeout=BUSY_FACTOR * now.timeout), watched
            elif self._startup and self._startup.shows_life():
                idle = 0
            if idle > now.timeout or (glances % 10 == 9 and self._called_upon()):
                workers = workers_of(self._trainer)
                try:
                    self._on_hang(now, self._dump(workers, idle))
                finally:
                    if os.getppid() == self._trainer:
                        # A stuck worker would never notice that its trainer is gone.
                        for pid, fatal in ((self._trainer, self._kill_signal),
                                           *((each.pid, signal.SIGKILL) for each in workers)):
                            with contextlib.suppress(ProcessLookupError):
                                os.kill(pid, fatal)
                return
            if now.timeout < math.inf and was_idle <= self._alarm < idle:
                with contextlib.suppress(OSError):
                    self._on_alarm(now, self._dump(workers_of(self._trainer), idle))

    def _dump(self, workers: list[Worker], idle: float) -> Dump:
        descriptor = self._stacks.fileno()

        def sizes() -> list[int]:
            return [os.fstat(descriptor).st_size, *(worker.size() for worker in workers)]

        starts = now = sizes()
        os.kill(self._trainer, DUMP_SIGNAL)
        for worker in workers:
            worker.ask_for_stacks()
        for _ in range(30):
            time.sleep(_TICK_SECONDS)
            before, now = now, sizes()
            if now == before and all(size > start for size, start in zip(now, starts)):
                break
        stacks = os.pread(descriptor, now[0] - starts[0], starts[0]).decode(errors='replace')
        stacks, stuck = stacks or _NO_STACKS, []
        for worker, start in zip(workers, starts[1:]):
            with contextlib.suppress(OSError, ValueError):  # it has ended
                name, sample, seconds, text = worker.read(start)
                doing = (f'has been loading sample {sample} for {describe_duration(seconds)}'
                         if sample else 'is between samples')
                stacks += f'\n{name} {doing}:\n{text or _NO_STACKS}'
                if sample and seconds > idle / 2:
                    stuck.append(f'{name} {doing}')
        return Dump(stacks, stuck)
