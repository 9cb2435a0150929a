"""Waits for the threads that Python did not start.

gloo's threads free a collective's tensors after it has returned, and enter Python for that.
"""
from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

_GLANCE_SECONDS = 0.002


def _look() -> dict[str, list[str]]:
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


def wait_for_rest(seconds: float) -> None:
    """Waits for at most this long, since some threads never rest, as NCCL's may not."""
    deadline = time.monotonic() + seconds
    threads = _look()
    while time.monotonic() < deadline:
        time.sleep(_GLANCE_SECONDS)
        before, threads = threads, _look()
        if threads == before and all(state == 'S' for state, *_ in threads.values()):
            return
