"""Processes: when this one began, the signals that ask it to stop, and who else is there."""
from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import time
from pathlib import Path
from typing import Container, Iterable, Iterator, NamedTuple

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
        ticks = int(Process.current().born)
        age = time.clock_gettime(_BOOTTIME) - ticks / os.sysconf('SC_CLK_TCK')
    except (OSError, IndexError, AttributeError):
        return _IMPORTED_AT
    # Some containers show a clock that doesn't match their /proc.
    return time.time() - age if age >= 0 else _IMPORTED_AT


def _stat(pid: int) -> list[str]:
    """The fields after the name. Empty if the process has ended, even if nobody waited for it."""
    try:
        fields = Path(f'/proc/{pid}/stat').read_text('latin-1').rpartition(')')[2].split()
    except OSError:
        return []
    return [] if fields[:1] in (['Z'], ['X']) and fields[17] == '1' else fields  # or has threads


@functools.lru_cache(maxsize=None)
def _here() -> str:
    return f'{socket.gethostname()} {os.stat("/proc/self/ns/pid").st_ino}'


class Process(NamedTuple):
    """Never mistaken for one with the same number on another node, in a container, or later."""

    place: str
    pid: int
    born: str

    @classmethod
    def current(cls) -> Process:
        return cls(_here(), os.getpid(), _stat(os.getpid())[19])

    @classmethod
    def find(cls, pid: int) -> Process | None:
        fields = _stat(pid)
        return cls(_here(), pid, fields[19]) if fields else None

    @property
    def is_local(self) -> bool:
        return self.place == _here()

    @property
    def is_alive(self) -> bool:
        """Whether it is alive, as far as can be seen from here."""
        return self.is_local and _stat(self.pid)[19:20] == [self.born]

    def _number(self, field: int) -> int:
        """0 once the process has ended."""
        fields = _stat(self.pid)
        return int(fields[field]) if fields else 0

    @property
    def name(self) -> str:
        return ''.join(self.strings('comm')).rstrip('\n')

    @property
    def parent(self) -> Process | None:
        return self.find(self._number(1))

    @property
    def shares_our_terminal_signals(self) -> bool:
        return self._number(2) == os.getpgrp()

    @property
    def has_terminal(self) -> bool:
        return self._number(4) != 0

    def ignores(self, number: int) -> bool:
        return bool(self._number(30) >> number - 1 & 1)

    def strings(self, file: str) -> list[str]:
        """Those of `cmdline` or `environ`; none if the process is gone, or is another user's."""
        try:
            return os.fsdecode(Path(f'/proc/{self.pid}/{file}').read_bytes()).split('\0')
        except OSError:
            return []


def processes() -> dict[int, Process]:
    """All that this machine shows, by id. Empty where there is no /proc."""
    found = (Process.find(int(folder.name)) for folder in Path('/proc').glob('[0-9]*'))
    return {each.pid: each for each in found if each}


def ancestry(pid: int) -> Iterator[Process]:
    """The process, its parent, and so on."""
    process = Process.find(pid)
    while process:
        yield process
        process = process.parent


def has_ended(pid: int) -> bool:
    return not _stat(pid) and Path('/proc/self').exists()


def below(pid: int, skipped: Container[Process] = ()) -> list[Process]:
    """The descendants, parents first, without `skipped` and what lies below those."""
    children: dict[int, list[Process]] = {}
    for folder in Path('/proc').glob('[0-9]*'):
        fields = _stat(int(folder.name))
        if fields:
            children.setdefault(int(fields[1]), []).append(
                Process(_here(), int(folder.name), fields[19]))
    found = [child for child in children.pop(pid, ()) if child not in skipped]
    for parent in found:
        found += [child for child in children.pop(parent.pid, ()) if child not in skipped]
    return found


def descendants(pid: int) -> list[int]:
    return [each.pid for each in below(pid)]


def send(targets: Iterable[Process], number: int) -> None:
    for process in targets:
        if process.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)
