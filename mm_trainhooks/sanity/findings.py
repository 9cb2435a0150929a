"""`sanity.json`: what the checks have found in a run. This module does not import torch."""
from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ..base import shapes, side_files

NAME = 'sanity.json'
FORMAT = 1
SHAPE = {
    'format': shapes.POSITIVE,
    # The run and its line. Without AutoResumeHook a run has no id, and both are left out.
    'run?': str, 'line?': shapes.COUNT,
    'findings': [{'check': str, 'subject': str, 'message': str, 'iteration': shapes.COUNT}],
    # The total batch and the base learning rate that belong together in this run.
    'batch?': {'total': shapes.POSITIVE, 'rate': shapes.number}}


class Finding(NamedTuple):
    check: str  # the name that `ignore` takes
    message: str
    iteration: int  # how many were finished when it was first found; 0 is before training


def read(work_dir: str | Path) -> list[Finding]:
    """Returns the findings that still hold. A missing, damaged or foreign file has none."""
    stored = side_files.read_or_empty(Path(work_dir) / NAME, SHAPE)
    identity = side_files.read_or_empty(Path(work_dir) / 'run_id.json')
    if stored.get('format') != FORMAT or not belongs_to(stored, identity.get('run')):
        return []
    return [Finding(each['check'], each['message'], each['iteration'])
            for each in stored['findings']]


def belongs_to(stored: dict[str, Any], run: str | None, line: int | None = None) -> bool:
    """An id that one side does not know cannot show that the file is foreign."""
    return all(own is None or stored.get(key, own) == own
               for key, own in (('run', run), ('line', line)))
