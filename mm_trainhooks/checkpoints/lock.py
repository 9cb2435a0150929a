"""One live job for each folder.

The kernel drops the lock of a job that dies, but an NFS server keeps that of a node that dies. So
the holder also touches the file, and a lock from another machine that lies untouched is broken.
"""
from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import IO, Callable

from ..base.files import LOCK_NAME
from ..run import UnsupportedError

BEAT_SECONDS = 5
SILENT_SECONDS = 60
_HELD_ELSEWHERE = (errno.EACCES, errno.EAGAIN)
# A relaunch can overtake the last moments of the job before it.
_PATIENCE_SECONDS = 3


class FolderInUseError(RuntimeError):
    """Another job is training in this folder."""


def check_folder(folder: Path) -> float:
    """Refuses one in which files cannot be replaced. Returns the time by its server's clock."""
    folder.mkdir(parents=True, exist_ok=True)
    first, second = (folder / f'.mm_trainhooks.probe.{uuid.uuid4().hex[:8]}' for _ in range(2))
    try:
        first.write_bytes(b'')
        second.write_bytes(b'')
        try:
            os.replace(first, second)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UnsupportedError(
                f'Files cannot be renamed in {folder} ({error.strerror}), as on a mounted object '
                'store, so no checkpoint could be written safely. Use a folder on a local disk, '
                'NFS or Lustre.') from error
        return second.stat().st_mtime
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                path.unlink()


def _machine() -> str:
    """Containers that share a kernel have different host names, and pods that don't the same."""
    try:
        return Path('/proc/sys/kernel/random/boot_id').read_text().strip()
    except OSError:
        return socket.gethostname()


def _holder(file: IO[str]) -> tuple[str, float | None]:
    """Who it is, and when it last touched the file if that is all there is to judge it by."""
    file.seek(0)
    name, _, machine = file.read().strip().partition('\n')
    remote = machine != _machine()
    return name or 'another job', os.fstat(file.fileno()).st_mtime if remote else None


class FolderLock:
    """A POSIX record lock: unlike `flock`, it isn't inherited by loader workers."""

    def __init__(self, folder: Path, say: Callable[[str], None] = lambda message: None) -> None:
        self.path = folder / LOCK_NAME
        self.supported = True
        self.lost = False  # to a job that took this one for dead
        self._file = self._acquire(say, clock_offset=check_folder(folder) - time.time())
        self._identity = os.fstat(self._file.fileno())
        self._file.truncate(0)
        self._file.write(f'process {os.getpid()} on {socket.gethostname()}\n{_machine()}\n')
        self._file.flush()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name='mm_trainhooks-lock', daemon=True)
        self._heart.start()

    def _acquire(self, say: Callable[[str], None], clock_offset: float) -> IO[str]:
        deadline, first_touch = time.monotonic() + _PATIENCE_SECONDS, None
        while True:
            # Opened anew each time, because NFS asks its server for a file's time only then.
            with contextlib.ExitStack() as closing:
                file = closing.enter_context(open(self.path, 'a+', errors='replace'))
                if self._try_lock(file):
                    closing.pop_all()  # closing would release the lock
                    return file
                holder, touched = _holder(file)
            if touched is not None and time.time() + clock_offset - touched > SILENT_SECONDS:
                say(f'{self.path} is locked by {holder}, which has been silent for over '
                    f'{SILENT_SECONDS} s. Its node is taken for dead, and the lock is broken.')
                self.path.unlink(missing_ok=True)
                continue
            if touched is not None and first_touch is None:
                first_touch = touched
                say(f'{self.path} is locked by {holder}. Waiting up to {SILENT_SECONDS} s for a '
                    'sign that it is alive.')
            if (touched is None or touched != first_touch) and time.monotonic() > deadline:
                raise FolderInUseError(
                    f'{self.path.parent} is in use by {holder}. Stop that job, or give this one '
                    f'another work dir or out_dir. If that job is gone, delete {self.path}.')
            time.sleep(0.1)

    def _try_lock(self, file: IO[str]) -> bool:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _HELD_ELSEWHERE:
                return False
            self.supported = False  # Lustre without its flock option, for one
        return True

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS) and self.still_held():
            with contextlib.suppress(OSError):
                os.utime(self._file.fileno())

    def still_held(self) -> bool:
        """Asks the file system; `lost` is the last answer, and at most one beat old."""
        with contextlib.suppress(OSError):  # a file that is merely gone has no new holder
            if not os.path.samestat(self._identity, self.path.stat()):
                self.lost = True
        return not self.lost

    def release(self) -> None:
        self._released.set()
        self._heart.join(BEAT_SECONDS)
        with contextlib.suppress(OSError):  # NFS, if the file was deleted
            self._file.close()


def is_locked(folder: Path) -> bool:
    """Whether a live job holds the lock. The holder must not ask, as that would release it."""
    with contextlib.suppress(OSError), open(folder / LOCK_NAME, errors='replace') as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            touched = _holder(file)[1]
            return error.errno in _HELD_ELSEWHERE and (
                touched is None or time.time() - touched < SILENT_SECONDS)
    return False
