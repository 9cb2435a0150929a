"""`validations.json`: what became of each validation of a run. Imports no torch."""
from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..base import files, shapes, side_files

NAME = 'validations.json'
FORMAT = 1
PENDING, SCORED, MISSING = 'pending', 'scored', 'missing'
_MOST_RECORDS = 1000  # the oldest are dropped, so that the file stays quick to write


def _text_or_none(value: Any) -> bool:
    return value is None or isinstance(value, str)


_SHAPE = {
    'format': range(1, FORMAT + 1), 'run': _text_or_none, 'checked': _text_or_none,
    'validations': [{
        'iteration': shapes.COUNT, 'epoch': lambda value: value is None or type(value) is int,
        'state': lambda value: value in (PENDING, SCORED, MISSING),
        'scores': {str: lambda value: value is None or type(value) in (int, float)},
        'reason': _text_or_none, 'seconds_saved': shapes.number,
        'id': lambda value: isinstance(value, str) and value.isalnum(),
        'texts?': {str: str}, 'context?': dict}]}


@dataclass
class Validation:
    iteration: int  # how many iterations were trained before it
    epoch: int | None  # counted from 1; None where the schedule counts iterations
    state: str = PENDING
    scores: dict[str, float] = field(default_factory=dict)  # only those that are numbers
    reason: str | None = None  # why the scores, or some of them, are missing
    seconds_saved: float = 0.0  # for how long training went on while the metric ran
    id: str = '0'
    texts: dict[str, str] = field(default_factory=dict)  # the scores that are text
    context: dict[str, Any] = field(default_factory=dict)  # what the stack needs to log it late

    def __str__(self) -> str:
        return f'iteration {self.iteration}' if self.epoch is None else f'epoch {self.epoch}'


@dataclass
class Records:
    run: str | None = None  # the id of the run, if it has one
    checked: str | None = None  # a digest of the config that passed the check before training
    validations: list[Validation] = field(default_factory=list)

    @classmethod
    def read(cls, work_dir: Path) -> Records:
        """The file only reports, so one that is missing, damaged or too new counts as empty."""
        stored = side_files.read_or_empty(work_dir / NAME, _SHAPE)
        validations = [Validation(**{key.name: each[key.name] for key in fields(Validation)
                                     if key.name in each})
                       for each in stored.get('validations', ())]
        for each in validations:
            each.scores = {name: math.nan if score is None else score
                           for name, score in each.scores.items()}
        return cls(stored.get('run'), stored.get('checked'), validations)

    def write(self, work_dir: Path) -> None:
        del self.validations[:-_MOST_RECORDS]
        stored = asdict(self)
        for each in stored['validations']:  # JSON has no NaN
            each['scores'] = {name: None if math.isnan(score) else score
                              for name, score in each['scores'].items()}
        files.write_json(work_dir / NAME, {'format': FORMAT, **stored})


def read(work_dir: Path) -> list[Validation]:
    """Returns the validations of the run in this work dir, the oldest first. Never raises."""
    return Records.read(Path(work_dir)).validations
