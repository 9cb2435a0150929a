"""Atomic file replacement: a reader sees the old file or the new one, never a part."""
from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, BinaryIO, Iterator

from . import side_files

PARTIAL_SUFFIX = '.mm_trainhooks-partial'
LOCK_NAME = '.mm_trainhooks.lock'
# Limits of the sweep, since a work dir may also hold a dataset or a million pictures.
_SWEPT_LEVELS, _SWEPT_FOLDERS_A_LEVEL, _SWEPT_ENTRIES = 4, 500, 1000


@contextlib.contextmanager
def renaming(path: Path) -> Iterator[Path]:
    """What is made under the name that this gives replaces `path`, unless that fails."""
    partial = path.with_name(f'.{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}')
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Write under a temporary name, fsync, rename. A failure leaves `path` as it was."""
    # Unbuffered, so that a worker forked meanwhile has no copy of pending bytes to flush.
    with renaming(path) as partial, open(partial, 'wb', buffering=0) as file:
        yield file
        if durable:
            os.fsync(file.fileno())
    if durable:
        sync_folder(path.parent)


def is_inside(path: str | Path, folder: str | Path) -> bool:
    real = Path(os.path.realpath(path))
    return Path(os.path.realpath(folder)) in (real, *real.parents)


def relative(path: Path, work_dir: Path) -> str:
    """Relative if it lies in the work dir, which may move."""
    return str(path.relative_to(work_dir) if work_dir in path.parents else path)


def write_all(file: BinaryIO, data: Any) -> int:
    """An unbuffered write may take only a part: on Linux, at most 2 GiB."""
    rest = memoryview(data).cast('B')
    size = len(rest)
    while rest:
        rest = rest[file.write(rest):]
    return size


def copy(source: Path, target: Path, durable: bool = True) -> None:
    with replacing(target, durable) as file:
        shutil.copyfile(source, file.name)


def sync_folder(folder: Path) -> None:
    # Some network and FUSE file systems refuse this; there the rename is all that we get.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str, durable: bool = False) -> None:
    with replacing(path, durable) as file:
        write_all(file, text.encode('utf-8', 'surrogateescape'))


def write_json(path: Path, value: Any, durable: bool = False) -> None:
    write_text(path, json.dumps(value, indent=2) + '\n', durable)


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    return side_files.read_or_empty(path)


def replace_link(link: Path, name: str) -> None:
    """Point `link` at a sibling. Without symlinks there is no link, rather than a stale one."""
    try:
        with renaming(link) as partial:
            os.symlink(name, partial)
    except OSError:
        link.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clear what killed writes left behind. Only for the holder of the folder's lock.

    Subfolders are swept too, the nearest first. Links are not followed. A subfolder with a lock
    file belongs to another job, which sweeps it itself.
    """
    level = _sweep(folder, None)
    for _ in range(_SWEPT_LEVELS):
        found = [_sweep(each, _SWEPT_ENTRIES) for each in level[:_SWEPT_FOLDERS_A_LEVEL]
                 if not os.path.lexists(each / LOCK_NAME)]
        # Small families come first, so that a large tree hides no folder of ours.
        level = [each for family in sorted(found, key=len) for each in family]


def _sweep(folder: Path, most_entries: int | None) -> list[Path]:
    """Returns the subfolders that it saw."""
    subfolders = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, most_entries):
            if entry.is_dir(follow_symlinks=False):
                subfolders.append(Path(entry.path))
            elif entry.name.startswith('.') and entry.name.endswith(PARTIAL_SUFFIX):
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)
    return subfolders
