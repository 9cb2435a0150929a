"""One nameless file in each node's shared memory, which the kernel frees with its last user."""
from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Iterator

from ..base.ranks import Ranks

FOLDER = Path('/dev/shm')
_PROC = Path('/proc')
_CGROUPS = Path('/sys/fs/cgroup')


def open_on_each_node(ranks: Ranks) -> tuple[int, bool]:
    """A descriptor, and whether this rank is the node's one writer. Every rank must enter.

    The file has a name only while it is empty, so not even SIGKILL leaves memory behind. If any
    rank cannot open it, all raise OSError.
    """
    path = FOLDER / f'mm_trainhooks-{ranks.share(uuid.uuid4().hex)}'
    descriptor, creator, problem = -1, False, None
    try:
        try:
            descriptor, creator = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), True
        except FileExistsError:
            descriptor = os.open(path, os.O_RDONLY)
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
    available = _counters(_PROC / 'meminfo').get('MemAvailable:')
    return max(0, min([shutil.disk_usage(FOLDER).free, *_room_in_cgroups(),
                       *([] if available is None else [available * 1024])]))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _room_in_cgroups() -> Iterator[int]:
    for line in _lines(_PROC / 'self/cgroup'):
        _, controllers, group = line.split(':', 2)
        if not controllers:
            root, limit_file, held = _CGROUPS, 'memory.max', ('anon', 'shmem')
        elif 'memory' in controllers.split(','):
            root, limit_file = _CGROUPS / 'memory', 'memory.limit_in_bytes'
            held = ('total_rss', 'total_shmem')
        else:
            continue
        own = Path(group.lstrip('/'))
        for folder in (own, *own.parents):
            limit = ''.join(_lines(root / folder / limit_file))
            if limit.isdigit():
                # Not the group's total use: the kernel gives up its page cache when asked.
                counters = _counters(root / folder / 'memory.stat')
                yield int(limit) - sum(counters.get(name, 0) for name in held)
