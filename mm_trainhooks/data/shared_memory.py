"""One nameless file in each node's shared memory, which the kernel frees with its last user."""
from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from ..base import memory
from ..base.ranks import Ranks

FOLDER = Path('/dev/shm')


def open_on_each_node(ranks: Ranks) -> tuple[int, bool]:
    """A descriptor, and whether this rank made its node's file. Every rank must enter.

    The file has a name only while it is empty, so not even SIGKILL leaves memory behind. If any
    rank cannot open it, all raise OSError.
    """
    path = FOLDER / f'mm_trainhooks-{ranks.share(uuid.uuid4().hex)}'
    descriptor, creator, problem = -1, False, None
    try:
        try:
            descriptor, creator = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), True
        except FileExistsError:
            descriptor = os.open(path, os.O_RDWR)
    except OSError as error:
        problem = error
    try:
        for reported in ranks.all_gather(problem):
            if reported is not None:
                raise reported
    except BaseException:
        if descriptor >= 0:
            os.close(descriptor)
        raise
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
    return descriptor, creator


def free_bytes() -> int:
    """Shared memory is RAM, and counts against the limit of a Slurm job or a container."""
    free, room = shutil.disk_usage(FOLDER).free, memory.room()
    return free if room is None else min(free, room)
