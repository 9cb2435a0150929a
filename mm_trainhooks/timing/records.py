"""The files in `WORK_DIR/timing`. docs/profiling.md describes their format."""
from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..base import files

FORMAT = 1


class NewerFormatError(ValueError):
    """The file is from a later version of this package."""


def rank_path(work_dir: Path, rank: int) -> Path:
    return work_dir / 'timing' / f'rank{rank}.json'


def profile_path(work_dir: Path) -> Path:
    return work_dir / 'timing' / 'profile.json'


def encode(record: dict[str, Any]) -> str:
    return json.dumps({'format': FORMAT, **record}, separators=(',', ':')) + '\n'


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, text)


def read(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    record = files.read_json(path)
    version = record.get('format')
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormatError(f'{path} has format {version}, and this version of mm_trainhooks '
                               f'reads up to {FORMAT}; upgrade the package')
    return record if version == FORMAT else {}
