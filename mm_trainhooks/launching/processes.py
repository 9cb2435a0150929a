"""The processes of a command, which are those below this one."""
from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import socket
from pathlib import Path
from typing import Iterable, NamedTuple, Sequence

_PR_SET_CHILD_SUBREAPER = 36


def _stat(pid: int) -> list[str]:
    """The fields after the name. Empty if the process has ended."""
    try:
        fields = Path(f'/proc/{pid}/stat').read_text('latin-1').rpartition(')')[2].split()
    except OSError:
        return []
    return [] if fields[:1] == ['Z'] and fields[17] == '1' else fields  # or threads are left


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

    @property
    def is_local(self) -> bool:
        return self.place == _here()

    @property
    def is_alive(self) -> bool:
        """As far as can be seen from here."""
        return self.is_local and _stat(self.pid)[19:20] == [self.born]

    @property
    def shares_our_terminal_signals(self) -> bool:
        return _stat(self.pid)[2:3] == [str(os.getpgrp())]


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        if process.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)


def adopt_orphans() -> None:
    """Whatever a command starts then stays below this process, even in a session of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(strangers: Iterable[Process] = ()) -> list[Process]:
    """Parents first, without `strangers` and what lies below them."""
    children: dict[int, list[Process]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir('/proc'))):
        fields = _stat(pid)
        if fields:
            children.setdefault(int(fields[1]), []).append(Process(_here(), pid, fields[19]))
    skipped, found = set(strangers), [Process.current()]
    for parent in found:
        found += [child for child in children.pop(parent.pid, ()) if child not in skipped]
    return found[1:]


def start(words: Sequence[str], env: dict[str, str]) -> int:
    """In our process group, so that the terminal stays the command's."""
    return os.posix_spawnp(words[0], list(words), env, setsigmask=(),
                           setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))  # Python ignores these


def reap() -> dict[int, int]:
    """The exit status of each child that has ended, as a shell gives it."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            codes[pid] = (128 + os.WTERMSIG(status) if os.WIFSIGNALED(status)
                          else os.WEXITSTATUS(status))
    return codes
