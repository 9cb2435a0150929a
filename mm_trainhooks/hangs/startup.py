"""Tells a start-up that hangs from one that is only long. Imports no torch.

Before the first iteration there are no steps to count, so the signs of life are those that the
kernel counts: time on the CPU, and bytes read or written.
"""
from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Iterable, NamedTuple

DEFAULT_TIMEOUT = '10m'
BUSY_FACTOR = 12  # a start-up that shows signs of life may last this many timeouts
LOOK_SECONDS = 0.5
# Heartbeats and loops that poll for a peer stay below these.
_LEAST_CPU_SHARE = 0.1
_LEAST_BYTES_PER_SECOND = 32 << 10


class _Usage(NamedTuple):
    cpu_seconds: float = 0
    bytes: int = 0
    waits: int = 0
    waits_for_storage: bool = False


def _count(path: str, names: str) -> int:
    try:
        return sum(map(int, re.findall(rf'^(?:{names}):\s*(\d+)', Path(path).read_text('latin-1'),
                                       re.MULTILINE)))
    except OSError:  # not every kernel has these files
        return 0


def _usage(pid: int) -> _Usage:
    fields = Path(f'/proc/{pid}/stat').read_text('latin-1').rpartition(')')[2].split()
    return _Usage(sum(map(int, fields[11:15])) / os.sysconf('SC_CLK_TCK'),
                  _count(f'/proc/{pid}/io', 'rchar|wchar'),
                  _count(f'/proc/{pid}/status', 'voluntary_ctxt_switches'), fields[0] == 'D')


class Activity:
    """Watches processes for signs of life."""

    def __init__(self) -> None:
        self._before: dict[int, _Usage] = {}
        self._clock = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._clock >= LOOK_SECONDS

    def seen(self, pids: Iterable[int]) -> bool:
        """Whether one of these processes has worked since the last call."""
        before, self._before = self._before, {}
        earlier, self._clock = self._clock, time.monotonic()
        seconds, worked = self._clock - earlier, False
        for pid in pids:
            with contextlib.suppress(OSError, IndexError):  # it has ended
                old = before.get(pid, _Usage())
                new = self._before[pid] = _usage(pid)
                worked |= (new.cpu_seconds - old.cpu_seconds > _LEAST_CPU_SHARE * seconds
                           or new.bytes - old.bytes > _LEAST_BYTES_PER_SECOND * seconds
                           # Listing files on slow storage moves no bytes, but each wait ends.
                           or (new.waits_for_storage and new.waits > old.waits))
        return worked
