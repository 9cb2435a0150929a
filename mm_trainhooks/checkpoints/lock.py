"""One live job for each folder. The kernel drops the lock of a job that dies."""
from __future__ import annotations

import errno
import fcntl
import os
import socket
import time
from pathlib import Path

LOCK_NAME = '.mm_trainhooks.lock'
_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)
# A relaunch can overtake the last moments of the job before it.
_PATIENCE_SECONDS = 3


class FolderInUseError(RuntimeError):
    """Another job is training in this folder."""


class FolderLock:
    """A POSIX record lock: unlike `flock`, it isn't inherited by loader workers."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = open(folder / LOCK_NAME, 'a+')  # noqa: SIM115 - closing releases the lock
        self.supported = True
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                self._file.seek(0)
                holder = self._file.read().strip() or 'another job'
                self._file.close()
                raise FolderInUseError(f'{folder} is in use by {holder}. Stop that job, or give '
                                       'this one another work dir or out_dir.')
            time.sleep(0.1)
        self._file.truncate(0)
        self._file.write(f'process {os.getpid()} on {socket.gethostname()}\n')
        self._file.flush()

    def _try_lock(self) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _HELD_ELSEWHERE:
                return False
            self.supported = False  # Lustre without its flock option, for one
        return True

    def release(self) -> None:
        self._file.close()


def is_locked(folder: Path) -> bool:
    """Not for the process that holds the lock: closing the file would release it."""
    try:
        with open(folder / LOCK_NAME) as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, PermissionError):
        return False
    except OSError as error:
        return error.errno in _HELD_ELSEWHERE
    return False
