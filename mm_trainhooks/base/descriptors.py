"""Keeps a forked process from disturbing the files and connections that it inherited."""
from __future__ import annotations

import contextlib
import fcntl
import os
import stat

_OPEN = '/proc/self/fd'


def unshare(keep: int) -> None:
    """Each readable file gets a position of its own, and each socket but `keep` is cut off.

    A dataset may seek in a file, or talk to a server, that it opened before its one worker was
    forked. A second reader would then change what that worker gets.
    """
    for descriptor in map(int, os.listdir(_OPEN) if os.path.isdir(_OPEN) else ()):
        try:
            kind = os.fstat(descriptor).st_mode
        except OSError:  # the listing's own
            continue
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        if descriptor > 2 and descriptor != keep and (stat.S_ISSOCK(kind) or (
                stat.S_ISREG(kind) and access in (os.O_RDONLY, os.O_RDWR))):
            _replace(descriptor, access)


def _replace(descriptor: int, access: int) -> None:
    own = None
    with contextlib.suppress(OSError):  # as for any socket
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(f'{_OPEN}/{descriptor}', access)
        os.lseek(own, position, os.SEEK_SET)
    if own is None:
        own = os.open(os.devnull, os.O_RDWR)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)
