"""Computes metrics in a fork of the trainer, which thus need not pickle or copy anything.

The trainer forks a watcher, which leads a session of its own and forks the process that computes.
When that process ends, or the trainer does, the watcher kills the session, with any process pools.
"""
from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Callable, NamedTuple, NoReturn, Sequence

import torch

from ..base import descriptors, forking
from ..base.process import STOP_SIGNALS
from ..base.text import describe_error
from ..data.seeding import generator_states, restore_generators
from ..run.metrics import Metric, Scores
from . import objects

_TICK_SECONDS = 0.02
# A process that waits for a thread or a lock of the trainer's waits for ever, and uses no CPU.
IDLE_SECONDS = 120.0


class Stored(NamedTuple):
    error: str | None


class Scored(NamedTuple):
    scores: Scores
    changes: dict[str, Any]  # of the metric's attributes
    generators: dict[str, Any]
    seconds: float


class Failed(NamedTuple):
    reason: str
    signal: int | None = None  # SIGKILL stands for any lack of memory


class MetricProcess:
    """Sends `Stored` if it is given `store`, then `Scored` for each metric up to a `Failed`."""

    def __init__(self, work: Sequence[tuple[Metric, Any]], generators: dict[str, Any],
                 store: Callable[[], None] | None) -> None:
        self._receiver, sender = multiprocessing.Pipe(duplex=False)
        trainer = os.getpid()
        _flush()
        forking.wait_until_safe()
        with sender:
            self._pid = os.fork()
            if not self._pid:
                try:
                    self._receiver.close()
                    _isolate(sender.fileno())
                    _store(store, sender)
                    _watch(trainer, sender, lambda: _compute(work, generators, sender))
                finally:
                    _end_session()

    def receive(self, seconds: float) -> Stored | Scored | Failed | None:
        """Returns None if no message comes in this time."""
        try:
            data = self._receiver.recv_bytes() if self._receiver.poll(seconds) else None
        except (EOFError, OSError):
            return Failed('its process was killed', signal.SIGKILL)
        try:
            return None if data is None else pickle.loads(data)
        except Exception as error:
            return Failed(f'its scores cannot be sent to the trainer ({error})')

    def close(self) -> None:
        for kill in (os.kill, os.killpg):  # the watcher first, which may not lead its session yet
            with contextlib.suppress(OSError):
                kill(self._pid, signal.SIGKILL)
        with contextlib.suppress(OSError):  # a handler of SIGCHLD may have reaped it
            os.waitpid(self._pid, 0)
        self._receiver.close()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _send(sender: Any, message: Any) -> None:
    # Not `send`, which would pass tensors through shared memory that ends with this process.
    sender.send_bytes(pickle.dumps(message))


def _isolate(keep: int) -> None:
    os.setsid()
    gc.freeze()  # or the collector would copy every page
    torch.set_num_threads(1)  # as in a loader's worker; the trainer's threads are not here
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number in STOP_SIGNALS:  # Slurm sends these to every process, and the trainer decides
            signal.signal(number, signal.SIG_IGN)
        elif callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    faulthandler.disable()  # or RecoveryHook would take a crash here for the trainer's
    descriptors.unshare(keep)
    with contextlib.suppress(OSError):  # if memory runs out, the kernel is to spare the trainer
        Path('/proc/self/oom_score_adj').write_text('1000')


def _end_session() -> NoReturn:
    if os.getsid(0) == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _store(store: Callable[[], None] | None, sender: Any) -> None:
    if store is not None:
        try:
            store()
        except Exception as error:
            _send(sender, Stored(describe_error(error)))
        else:
            _send(sender, Stored(None))


def _compute(work: Sequence[tuple[Metric, Any]], generators: dict[str, Any], sender: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a pool ends its workers with it
    restore_generators(generators)  # a fork reseeds `random`
    try:
        for metric, predictions in work:
            began, before = time.monotonic(), objects.marks(metric.owner)
            scores = metric.compute(predictions)
            _flush()
            _send(sender, Scored(scores, objects.small_changes(metric.owner, before),
                                 generator_states(), time.monotonic() - began))
    except BaseException as error:
        _flush()
        no_memory = isinstance(error, (MemoryError, BrokenProcessPool))
        _send(sender, Failed(f'it raised {type(error).__name__} in another process ({error})',
                             signal.SIGKILL if no_memory else None))


def _watch(trainer: int, sender: Any, compute: Callable[[], None]) -> None:
    try:
        worker = os.fork()
    except OSError as error:
        _send(sender, Failed(f'no process could be started for it ({error.strerror})'))
        return
    if not worker:
        try:
            compute()
        finally:
            os._exit(0)
    used, looked = -1, time.monotonic()
    while os.getppid() == trainer:
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:  # if it has sent all of its scores, nobody reads this
            number = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
            _send(sender, Failed(f'its process was ended by {signal.Signals(number).name}'
                                 if number else 'its process exited', number))
            return
        if time.monotonic() - looked > IDLE_SECONDS:
            before, used, looked = used, _ticks_used(), time.monotonic()
            if used == before != 0:
                _send(sender, Failed('it stood still in another process'))
                return
        time.sleep(_TICK_SECONDS)


def _ticks_used() -> int:
    """Stands for the CPU time of the other processes of this session. It is 0 without /proc."""
    total = 0
    for path in Path('/proc').glob('[0-9]*/stat'):
        with contextlib.suppress(OSError, IndexError):
            fields = path.read_text('latin-1').rpartition(')')[2].split()
            if int(fields[3]) == os.getpid() != int(path.parent.name):
                total += 1 + sum(map(int, fields[11:15]))
    return total
