"""The JSON log, read as the list of rows that a tracker should have, in the order of sending."""
from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Callable, Dict, NamedTuple, Optional

from .json_log import rows_backwards

_ROUNDING = 1e-5  # MMCV's log keeps five decimals
_NO_RESULTS = ('time', 'memory', 'learning_rate', 'momentum')


class SentRow(NamedTuple):
    iteration: int
    step: int | None  # as the stack passes it, which may be an epoch. None if the log doesn't tell
    values: dict[str, float]
    is_training: bool  # these rows come in the order of their iterations; scores may come late
    is_guess: bool = False  # the log doesn't tell the iteration, so it is the last row's

    @property
    def results(self) -> dict[str, float]:
        """The values that tell this row from another: its losses, or else its scores."""
        return {name: value for name, value in self.values.items() if 'loss' in name} or {
            name: value for name, value in self.values.items()
            if not any(word in name for word in _NO_RESULTS)}

    def matches(self, value_of: Callable[[str], Any]) -> bool:
        return all(_is_close(value, value_of(name)) for name, value in self.results.items())


def _is_close(value: float, other: Any) -> bool:
    try:
        return math.isclose(value, other, abs_tol=_ROUNDING) or (
            math.isnan(value) and math.isnan(other))
    except TypeError:  # W&B may keep only a maximum, or spell out NaN
        return other is not None


def numbers_in(row: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, (int, float))}


# Is given a row of the log, and the iteration of the last training row before it.
Translate = Callable[[Dict[str, Any], int], Optional[SentRow]]
IsHeld = Callable[[SentRow], bool]


def placed_by(validations: list[Any], translate: Translate) -> Translate:
    """Gives a row the iteration of the validation that has its scores, in place of a guess."""
    def placed(stored: dict[str, Any], last_iteration: int) -> SentRow | None:
        row = translate(stored, last_iteration)
        if row is None or not row.is_guess:
            return row
        fitting = (each.iteration for each in validations if each.scores and all(
            _is_close(score, stored.get(name)) for name, score in each.scores.items()))
        return row._replace(iteration=min(fitting, key=lambda at: abs(at - last_iteration),
                                          default=row.iteration))

    return placed


def read_tail(path: Path, size: int, translate: Translate, first: IsHeld) -> list[SentRow]:
    """The rows of the first `size` bytes, from the last training row for which `first` holds.

    It reads from the end, so its time grows with the rows that it returns.
    """
    stored = []
    for each in rows_backwards(path, size):
        stored.append(each)
        row = translate(each, 0)
        if row and row.is_training and first(row):
            break
    rows, iteration = [], 0
    while stored:
        row = translate(stored.pop(), iteration)
        if row:
            rows.append(row)
            iteration = row.iteration if row.is_training else iteration
    return rows


def split(rows: list[SentRow], is_held: IsHeld) -> tuple[list[SentRow], list[SentRow]]:
    """Into those that a tracker holds and those that it lacks. It got the rows in order."""
    held, lacking = [], []
    all_held = others_held = False
    for row in reversed(rows):
        # A score may equal an earlier one by chance, so it proves nothing about training rows.
        if all_held or (others_held and not row.is_training) or is_held(row):
            all_held, others_held = all_held or row.is_training, True
            held.append(row)
        else:
            lacking.append(row)
    return held[::-1], lacking[::-1]
