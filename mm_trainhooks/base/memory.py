"""How much memory a process holds, and how much more this job may take. Linux tells."""
from __future__ import annotations

from pathlib import Path
from typing import Iterator

_PROC = Path('/proc')
_CGROUPS = Path('/sys/fs/cgroup')


def _kilobytes(path: Path, *names: str) -> int:
    counters = _counters(path)
    return 1024 * sum(counters.get(f'{name}:', 0) for name in names)


def held() -> int:
    """Returns the memory that this process holds, less mapped files.

    Batches that it keeps are in shared memory.
    """
    return _kilobytes(_PROC / 'self/status', 'RssAnon', 'RssShmem', 'VmSwap')


def private(pid: int) -> int:
    """What a worker has beyond the pages that it still shares with its parent; 0 once it is gone.

    The kernel walks all of its pages for this, which can take a tenth of a second.
    """
    return _kilobytes(_PROC / f'{pid}/smaps_rollup', 'Private_Dirty', 'SwapPss')


def room() -> int | None:
    """Until the node, the Slurm job or the container runs out."""
    available = _counters(_PROC / 'meminfo').get('MemAvailable:')
    rooms = [*_room_in_cgroups(), *([] if available is None else [available * 1024])]
    return max(0, min(rooms)) if rooms else None


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text('latin-1').splitlines()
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
