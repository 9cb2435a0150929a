"""Chooses a safe moment to fork a process that has just taken part in a collective."""
from __future__ import annotations

import contextlib
import multiprocessing
import threading
import time
from pathlib import Path

from torch.utils.data import DataLoader

from .ranks import rank_and_size

_GLANCE_SECONDS = 0.002
_PATIENCE_SECONDS = 0.1  # some threads never rest, as NCCL's may not


def _native_threads() -> dict[str, list[str]]:
    """The state of each, and how often it has been scheduled."""
    # A Thread's own id is stale in a process that was itself forked.
    ours = set(map(str, [threading.get_native_id(),
                         *(thread.native_id for thread in threading.enumerate())]))
    threads = {}
    for task in Path('/proc/self/task').glob('*'):
        if task.name not in ours:
            with contextlib.suppress(OSError):  # it has ended
                threads[task.name] = [
                    line.split()[1] for line in (task / 'status').read_text('latin-1').splitlines()
                    if line.startswith(('State:', 'voluntary_ctxt', 'nonvoluntary_ctxt'))]
    return threads


def before_workers(loader: DataLoader) -> None:
    if loader.num_workers and (
            loader.multiprocessing_context or multiprocessing).get_start_method() == 'fork':
        wait_until_safe()


def wait_until_safe() -> None:
    """gloo's threads free a collective's tensors after it has returned, and enter Python for that.

    A child that is forked just then inherits the lock on the interpreter's list of threads, and
    hangs before its first line.
    """
    if rank_and_size()[1] == 1:
        return
    deadline = time.monotonic() + _PATIENCE_SECONDS
    threads = _native_threads()
    while time.monotonic() < deadline:
        time.sleep(_GLANCE_SECONDS)
        before, threads = threads, _native_threads()
        if threads == before and all(state == 'S' for state, *_ in threads.values()):
            return
