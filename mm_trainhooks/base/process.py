"""Processes: when this one began, the signals that ask it to stop, and who else is there."""
from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
_IMPORTED_AT = time.time()
_BOOTTIME = getattr(time, 'CLOCK_BOOTTIME', 7)  # Linux's number; conda's Python 3.8 lacks the name


def process_start() -> float:
    """As a Unix time. Importing torch and building datasets can take minutes of a limit.

    Under `mm-trainhooks run` it is that command's start, since its restarts share one allocation.
    """
    with contextlib.suppress(KeyError, ValueError):
        return float(os.environ['MM_TRAINHOOKS_RUN_START'])
    try:
        ticks = int(Path('/proc/self/stat').read_text().rpartition(')')[2].split()[19])
        age = time.clock_gettime(_BOOTTIME) - ticks / os.sysconf('SC_CLK_TCK')
    except (OSError, AttributeError):
        return _IMPORTED_AT
    # Some containers show a clock that doesn't match their /proc.
    return time.time() - age if age >= 0 else _IMPORTED_AT


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    has_terminal: bool
    ignored_signals: int  # bit n - 1 stands for signal n

    def strings(self, file: str) -> list[str]:
        """Those of `cmdline` or `environ`; none if the process is gone, or is another user's."""
        try:
            return os.fsdecode(Path(f'/proc/{self.pid}/{file}').read_bytes()).split('\0')
        except OSError:
            return []


def processes() -> dict[int, Process]:
    """All that this machine shows, by id. Empty where there is no /proc."""
    found = {}
    for folder in Path('/proc').glob('[0-9]*'):
        with contextlib.suppress(OSError, IndexError):  # it has ended
            head, _, tail = (folder / 'stat').read_text('latin-1').rpartition(')')
            pid, fields = int(folder.name), tail.split()
            found[pid] = Process(pid, head.partition('(')[2], int(fields[1]), fields[4] != '0',
                                 int(fields[30]))
    return found


def has_ended(pid: int) -> bool:
    """Also true of a process that its parent has not yet waited for."""
    try:
        return Path(f'/proc/{pid}/stat').read_text('latin-1').rpartition(') ')[2][:1] in 'ZX'
    except OSError:
        return Path('/proc/self').exists()


def descendants(pid: int) -> list[int]:
    table, found = processes(), [pid]
    for parent in found:
        found += [each.pid for each in table.values() if each.parent == parent]
    return found[1:]
