"""`resume_check/rankN.json`: the latest steps that a rank trained just after a save."""
from __future__ import annotations

import itertools
import json
from pathlib import Path

from ...base import files, side_files
from . import steps
from .steps import Record

FOLDER = 'resume_check'
FORMAT = 1
_SHAPE = {'format': range(FORMAT, FORMAT + 1), 'run': str,
          'steps': [{**steps.SHAPE, 'launch': str}]}


class RecordFile:
    """A file that is damaged, newer or of another run counts as empty, and is replaced."""

    def __init__(self, work_dir: Path, rank: int, run_id: str, most_steps: int) -> None:
        self._path = work_dir / FOLDER / f'rank{rank}.json'
        self._run_id, self._most_steps = run_id, most_steps
        stored = side_files.read_or_empty(self._path, _SHAPE)
        self._records: list[Record] = stored['steps'] if stored.get('run') == run_id else []
        self._texts = list(map(json.dumps, self._records))  # each is written many times

    def following(self, launch: str | None, iteration: int) -> list[Record]:
        """The steps that this launch trained after this many, up to the first that is missing."""
        own = {each['iteration']: each for each in self._records if each['launch'] == launch}
        return [own[number] for number in itertools.takewhile(own.__contains__,
                                                              itertools.count(iteration + 1))]

    def add(self, launch: str, record: Record) -> None:
        self._texts = [*self._texts, json.dumps({'launch': launch, **record})][-self._most_steps:]
        self._path.parent.mkdir(exist_ok=True)
        rows = ',\n'.join(self._texts)
        files.write_text(self._path, f'{{"format": {FORMAT}, "run": {json.dumps(self._run_id)}, '
                                     f'"steps": [\n{rows}]}}\n')
