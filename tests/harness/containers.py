"""Process 1 of a PID namespace, as a container's command is."""
import ctypes
import os
import signal
from pathlib import Path

from mm_trainhooks.base import process

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_RECURSIVELY_PRIVATE = 0x44000
_PR_SET_PDEATHSIG = 1


def become_process_1(note=None):
    """For a forked process. The caller goes on in a child, whose id outside is written to `note`.

    The parent stays outside, as a container's runtime does, and exits with the child's status.
    """
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    assert not libc.unshare(_NEW_PIDS | _NEW_MOUNTS | _NEW_USERS * bool(user)), ctypes.get_errno()
    if user:
        for name, text in dict(setgroups='deny', uid_map=f'0 {user} 1',
                               gid_map=f'0 {group} 1').items():
            Path('/proc/self', name).write_text(text)
    assert not libc.mount(None, b'/', None, _RECURSIVELY_PRIVATE, None)
    assert not libc.mount(b'shm', b'/dev/shm', b'tmpfs', 0, None)  # OpenMP names files by pid
    pid = os.fork()
    if pid:
        if note:
            note.write_text(str(pid))
        status = os.waitpid(pid, 0)[1]
        os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    assert not libc.mount(b'proc', b'/proc', b'proc', 0, None)
    assert os.getpid() == 1
    process._here.cache_clear()
