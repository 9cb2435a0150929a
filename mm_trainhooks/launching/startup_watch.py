"""Notices a command that hangs before its own watchdog runs, as in its first collective."""
from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Iterable

from ..base import arguments, hook_table
from ..base.arguments import describe_duration
from ..hangs.startup import BUSY_FACTOR, DEFAULT_TIMEOUT, LOOK_SECONDS, Activity
from . import hook_list, processes
from .channel import Note
from .processes import Process


def timeout_in(hooks: str) -> float | None:
    """Returns the timeout of the HangWatchdogHook in `--hooks`, if there is one."""
    listed = hook_list.parse(hooks)
    for name, given in listed + [(name, {}) for name in hook_table.implied(listed)]:
        if name == 'HangWatchdogHook':
            with contextlib.suppress(TypeError, ValueError):  # the job names the mistake
                return arguments.duration('timeout', given.get('timeout', DEFAULT_TIMEOUT))
    return None


def _has_torch(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return b'libtorch' in Path(f'/proc/{pid}/maps').read_bytes()
    return False


class StartupWatch:
    """`timeout` is HangWatchdogHook's. With None, nothing is watched until a job tells its own."""

    def __init__(self, timeout: float | None, strangers: Iterable[Process]) -> None:
        self.timeout = timeout
        self._strangers = strangers
        self._activity = Activity()
        self._clock = time.monotonic()
        self._idle = self._with_runner = 0.0

    def hang(self, notes: list[Note]) -> str | None:
        """Returns a description if the command hangs."""
        self.timeout = next(filter(None, (note.hang_timeout for note in notes)), self.timeout)
        if self.timeout is None or not self._activity.is_due:
            return None
        earlier, self._clock = self._clock, time.monotonic()
        seconds = min(self._clock - earlier, 4 * LOOK_SECONDS)  # the job may have been frozen
        live = [note for note in notes if not note.closed and not note.error]
        starting = not notes or (live and not any(note.set_up for note in live))
        pids = [each.pid for each in processes.descendants(self._strangers)] if starting else []
        # Behind `srun` or `ssh`, nothing of the job can be seen from here.
        if self._activity.seen(pids) or not any(map(_has_torch, pids)):
            self._idle = 0
        else:
            self._idle += seconds
        self._with_runner = self._with_runner + seconds if starting and any(
            note.process.is_alive for note in live) else 0
        if self._idle > self.timeout:
            return f'no progress for {describe_duration(self.timeout)} before training began'
        if self._with_runner > BUSY_FACTOR * self.timeout:
            return (f'training did not begin within {describe_duration(BUSY_FACTOR * self.timeout)}'
                    f", which is {BUSY_FACTOR} times HangWatchdogHook's timeout")
        return None
