"""Names and `meta` fields of checkpoint format 1, which docs/checkpoints.md describes."""
from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from ..run import Position, ResumeError

FORMAT = 1
KEY = 'mm_trainhooks'
LATEST_LINK = 'latest_iter.pth'
MODEL_FOLDER, LAST_MODEL = 'model', 'model_last.pth'  # CheckpointSaver's
RESUME_NAME = re.compile(r'iter_(\d+)_epoch_(\d+)_inneriter_(\d+)\.pth')


def file_name(position: Position) -> str:
    return (f'iter_{position.iter:010d}_epoch_{position.epoch:04d}'
            f'_inneriter_{position.inner_iter:08d}.pth')


def stamp_of(meta: dict[str, Any], path: object) -> dict[str, Any]:
    """What the plugin added to `meta`; empty for a file written without it."""
    stamp = meta.get(KEY) or {}
    if stamp and stamp.get('format') != FORMAT:
        raise ResumeError(f'{path} has checkpoint format {stamp.get("format")!r}, and this '
                          f'mm_trainhooks reads format {FORMAT}. Upgrade mm_trainhooks.')
    # MMCV 1.x without our hooks copies a resumed file's `meta` into all that it writes later.
    # A stamp of the file's own is ahead of `iter` by one at most.
    if 'position' in stamp and stamp['position'][0] - meta.get('iter', 0) not in (0, 1):
        del meta[KEY]
        meta.pop('inner_iter', None)
        return {}
    return stamp


def fingerprint(meta: dict[str, Any]) -> str:
    """Tells checkpoints apart by content, so that it survives a move or a copy."""
    return '/'.join(str(meta.get(key)) for key in ('iter', 'epoch', 'time', 'seed'))


@dataclass
class Line:
    """A line of descent. Choosing and pruning stay within the one with the highest number."""

    number: int = 0
    # The explicit checkpoint that it began from: the path as given, and its fingerprint.
    start_path: str | None = None
    start_fingerprint: str | None = None
    # Fingerprints of files in the same folders that belong to some other history.
    ignored: list[str] = field(default_factory=list)
    # How often iterations were renumbered for another epoch length; later ones may be lower.
    renumbered: int = 0
