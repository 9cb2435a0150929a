"""Reads the losses, the learning rate and the scores of a run from its log of scalars."""
from __future__ import annotations

import contextlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, Dict

from ...checkpoints.metric_rule import rule_for
from ...logs.records import Records
from ...run import ResumeError
from ..series import Series, not_finite

Scores = Dict[int, Dict[str, float]]  # by the number of iterations trained before the validation

_LONGEST_ROW = 1 << 20
_LARGEST = 1e100  # a larger value counts as infinite, so that sums and scales cannot overflow
_NO_SCORES = re.compile(r'mode|epoch|iter|step|memory|momentum|eval_iter_num|(\w+[/_])?(lr|time)')
_CURVES = re.compile(r'loss|(^|[/_])(lr|grad_norm)$')
# What papers report first, in the order in which we look for it.
_HEADLINES = [re.compile(rf'(^|[/_]){name}$', re.IGNORECASE) for name in (
    'amota', 'nds', r'overall_3d_(ap40_)?moderate', 'pq', 'bbox_map', r'map(_0\.25)?', 'miou', 'ap',
    r'top[-_]?1(_acc)?', 'accuracy')]


def log_of(work_dir: Path) -> Path | None:
    """The joined log of the current run, or else the stack's own log of the last launch."""
    with contextlib.suppress(ResumeError, OSError):
        records = Records(work_dir)
        for record in sorted(records.all, key=lambda record: record.opened)[-1:]:
            for log in (*record.paths, *record.borrowed):
                path = records.where(record, log)
                if path is not None and path.is_file():
                    return path
        stock = [*work_dir.glob('*/vis_data/scalars.json'), *work_dir.glob('*.log.json'),
                 work_dir / 'vis_data/scalars.json']  # if given the folder of one launch
        return max(filter(Path.is_file, stock), key=os.path.getmtime, default=None)
    return None


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):  # a kill may have torn it
        return {}
    return row if isinstance(row, dict) else {}


def _count(row: dict[str, Any], key: str) -> int:
    value = row.get(key)
    return value if type(value) is int and 0 <= value < 10 ** 15 else 0


def bounded(value: float) -> float:
    return math.inf if abs(value) > _LARGEST else float(value)


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {name: bounded(value) for name, value in row.items() if type(value) in (int, float)}


class Curves:
    """`epoch_length` is in iterations. With `scores_only`, most rows are not even parsed."""

    def __init__(self, work_dir: Path, epoch_length: int | None, scores_only: bool = False) -> None:
        self.scores: Scores = {}
        self.last_row: dict[str, float] = {}
        self._series = Series()
        self._length = epoch_length
        self._epoch_start = 0
        self._iteration = self._epoch = 0  # of the last row of training
        path = log_of(work_dir)
        if path is not None:
            with contextlib.suppress(OSError), open(path, 'rb') as file:
                self._read(file, scores_only)
        self.points = self._series.points

    def _read(self, file: Any, scores_only: bool) -> None:
        unread = b''
        for line in iter(lambda: file.readline(_LONGEST_ROW), b''):
            if line.startswith(b'{"mode": "train"') or (
                    b'"iter": ' in line and not line.startswith(b'{"mode"')):
                if scores_only:
                    unread = line
                else:
                    self._add_training(_parse(line))
            elif b'time": ' in line or line.startswith(b'{"mode": "val"'):
                self._add_training(_parse(unread))
                self._add_validation(_parse(line))

    def _add_training(self, row: dict[str, Any]) -> None:
        iteration, epoch = _count(row, 'step') or _count(row, 'iter'), _count(row, 'epoch')
        if 'mode' in row and self._length and iteration <= self._length:  # counted in its epoch
            iteration += (epoch - 1) * self._length
        elif 'mode' in row and not self._length:
            if epoch > self._epoch and iteration <= self._iteration - self._epoch_start:
                self._epoch_start = self._iteration
            iteration += self._epoch_start
        if iteration > self._iteration:
            self._iteration, self._epoch = iteration, epoch
            self.last_row = {name: value for name, value in _numbers(row).items()
                             if _CURVES.search(name)}
            # Each curve has its own marks: under mixed precision, only the norm overflows.
            self._series.add(0, iteration, dict(
                (name, value) if math.isfinite(value) else (not_finite(name), 1.0)
                for name, value in self.last_row.items()))

    def _add_validation(self, row: dict[str, Any]) -> None:
        """A row names its epoch or its iteration. Scores from the background may come late."""
        number = _count(row, 'epoch' if 'mode' in row else 'step')
        if self._length and 0 < number <= self._epoch:
            iteration = number * self._length
        elif 'mode' not in row and number > max(self._epoch, 1):
            iteration = number
        else:
            iteration = self._iteration
        scores = {name: value for name, value in _numbers(row).items()
                  if not _NO_SCORES.fullmatch(name)}
        if scores:
            self.scores.setdefault(iteration, {}).update(scores)


def main_metric(scores: Scores, work_dir: Path) -> str | None:
    """The metric that `save_best` follows, or else the one that the field usually reports."""
    names = list(dict.fromkeys(name for each in scores.values() for name in each))
    if len(names) > 1:
        for path in work_dir.glob('best_*'):
            for name in names:
                if re.match(rf'best_{re.escape(name)}_(epoch|iter)_'.replace('/', '_'), path.name):
                    return name
    usual = [name for pattern in _HEADLINES for name in names if pattern.search(name)]
    return next(iter(usual or list(filter(rule_for, names)) or names), None)
