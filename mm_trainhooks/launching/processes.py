"""The processes of a command, which are those below this one."""
from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from typing import Iterable, Sequence

from ..base.process import Process, below, send

__all__ = ['Process', 'adopt_orphans', 'descendants', 'reap', 'send', 'start']

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Whatever a command starts then stays below this process, even in a session of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(strangers: Iterable[Process] = ()) -> list[Process]:
    """Parents first, without `strangers` and what lies below them."""
    return below(os.getpid(), set(strangers))


def start(words: Sequence[str], env: dict[str, str]) -> int:
    """Starts it in our process group, so that the terminal stays the command's."""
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
