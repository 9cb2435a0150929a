"""Runs a user's code in a forked copy of this process, so that this one stays as it is."""
from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import math
import mmap
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterable

import torch

from . import descriptors, forking
from .text import describe_error

_MAP_FIXED = 0x10
_LARGEST_COPIED = 16 << 20


def collect(work: Callable[[], Iterable[Any]], seconds: float) -> tuple[list[Any], str | None]:
    """Returns what `work` yields in the copy, and why that ended early if it did."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver:
        with sender:
            forking.wait_until_safe()
            try:
                pid = os.fork()
            except OSError as error:
                return [], f'no process could be started ({error.strerror})'
            if not pid:
                _serve(work, sender, seconds)
        try:
            return _receive(receiver, seconds)
        finally:
            with contextlib.suppress(OSError):  # a handler of SIGCHLD may have reaped it
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _receive(receiver: Any, seconds: float) -> tuple[list[Any], str | None]:
    results: list[Any] = []
    deadline = time.monotonic() + seconds
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            more, value = receiver.recv()
            if not more:
                return results, value
            results.append(value)
    except (EOFError, OSError):
        return results, 'the process that did it died'
    return results, f'it took more than {seconds:g} seconds'


def _serve(work: Callable[[], Iterable[Any]], sender: Any, seconds: float) -> None:
    try:
        _isolate(sender.fileno())
        signal.alarm(math.ceil(seconds) + 1)  # in case the parent is killed while this one hangs
        for value in work():
            sender.send((True, value))
        sender.send((False, None))
    except BaseException as error:
        sender.send((False, f'it raised {describe_error(error)}'))
    finally:
        os._exit(0)


def _isolate(keep: int) -> None:
    gc.freeze()  # or the collector would copy every page
    torch.set_num_threads(1)  # as in a loader's worker; the parent's threads are not here
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # such a handler may save a checkpoint
            signal.signal(number, signal.SIG_DFL)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    descriptors.unshare(keep)
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    if sys.platform == 'linux':
        _unshare_memory()


def _unshare_memory() -> None:
    """A dataset may count in shared memory. A small block is copied; a write to any other kills."""
    libc = ctypes.CDLL(None)
    for line in Path('/proc/self/maps').read_text('latin-1').splitlines():
        span, access, *_ = line.split()
        if access != 'rw-s':
            continue
        start, end = (int(each, 16) for each in span.split('-'))
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if end - start > _LARGEST_COPIED or (' /dev/' in line and ' /dev/shm/' not in line
                                             and ' /dev/zero' not in line):
            libc.mprotect(*place, mmap.PROT_READ)
            continue
        content = ctypes.string_at(start, end - start)
        libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE,
                  mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, ctypes.c_long(0))
        ctypes.memmove(start, content, len(content))
