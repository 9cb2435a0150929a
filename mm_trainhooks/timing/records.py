"""The files in `WORK_DIR/timing`. docs/formats.md describes their format."""
from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from ..base import files, side_files
from ..base.shapes import COUNT, POSITIVE, number

FORMAT = 1
REST = 'dataset, outside the transforms'  # stands among the names of the transforms


def _is_sum(value: Any) -> bool:
    """A loss may be far larger than any time or size."""
    return math.isfinite(value) if isinstance(value, float) else number(value)


_FORMATS = range(1, FORMAT + 1)
_TOTALS = {'steps': COUNT, 'samples': COUNT, 'phases': {str: number}, 'epoch_start_wait': number}
_LAUNCH = {
    **_TOTALS, **dict.fromkeys(('id', 'state', 'stack', 'host', 'device'), str),
    **dict.fromkeys(('first_iter', 'last_iter', 'max_iters', 'num_workers'), COUNT),
    **dict.fromkeys(('started', 'updated', 'peak_memory'), number),
    'whole': bool, 'persistent_workers': bool, 'world_size': POSITIVE, 'cpus': POSITIVE,
    'wall': {str: number}, 'startup?': {str: number}, 'since_request?': _TOTALS,
    'memory_growth?': {str: {'headline': str, 'advice': str, 'seconds_left': _is_sum}}}
_POINT = {'launch': COUNT, 'first': COUNT, 'last': COUNT, 'sums': {str: (_is_sum, POSITIVE)}}
_RANK = {'format': _FORMATS, 'launches': [_LAUNCH], 'width': POSITIVE, 'points': [_POINT]}
_PROFILE = {
    'format': _FORMATS, 'written': number, 'traces?': [str], 'transforms?': {str: number},
    'operators?': [{'name': str, 'seconds': number}],
    'slow_samples?': {str: {'count': POSITIVE, 'of': POSITIVE, 'seconds': number, 'usual': number}},
    'waits?': {'total': COUNT, 'measured': bool, 'whole': bool, 'lines': [{
        **dict.fromkeys(('file', 'function', 'source'), str), 'line': COUNT, 'count': COUNT,
        'callers': [str]}]},
    'parts?': [{'name': str, 'label': str, 'kind': str, 'depth': range(1000), 'forward': number,
                'backward': number, 'memory': number}]}
_PROFILE_NAME = 'profile.json'


def rank_path(work_dir: Path, rank: int) -> Path:
    return work_dir / 'timing' / f'rank{rank}.json'


def ranks(work_dir: Path) -> list[int]:
    """Returns the ranks that have a file."""
    numbers = (path.stem[len('rank'):] for path in (work_dir / 'timing').glob('rank*.json'))
    return sorted(int(each) for each in numbers if each.isdecimal())


def profile_path(work_dir: Path) -> Path:
    return work_dir / 'timing' / _PROFILE_NAME


def encode(record: dict[str, Any]) -> str:
    return json.dumps({'format': FORMAT, **record}, separators=(',', ':')) + '\n'


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, text)


def read(path: Path) -> dict[str, Any]:
    """Returns an empty record if the file is missing. Raises as `side_files.read` does."""
    return side_files.read(path, _PROFILE if path.name == _PROFILE_NAME else _RANK, FORMAT) or {}
