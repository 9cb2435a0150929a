"""The scores of a run, from its log and its record of validations. Imports no torch."""
from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import Any

from ..base import files, shapes
from ..checkpoints.metric_rule import rule_for
from ..run.events import Listener, Step
from ..timing.report import curves
from . import records

_FIELD = 'scores'  # of `status.json`
_SHAPE = {**dict.fromkeys(('metric', 'last', 'best', 'stamp'), str),
          'pending': shapes.COUNT, 'missing': shapes.COUNT}
_TRAINING_PER_READING = 500  # so that reading the log takes at most 0.2% of the time
_LONGEST_READING_AT_THE_END = 1  # in seconds


class RunScores:
    def __init__(self, work_dir: Path, max_iters: int, max_epochs: int | None,
                 with_curves: bool = False) -> None:
        self._stamp = _stamp(work_dir)
        stored = records.Records.read(work_dir)
        own = stored.run in (None, files.read_json(work_dir / 'run_id.json').get('run', stored.run))
        self._validations = stored.validations if own else []
        self.pending = [each for each in self._validations if each.state == records.PENDING]
        self.missing = [each for each in self._validations if each.reason]
        self.seconds_saved = sum(each.seconds_saved for each in self._validations)
        self.epoch_length = max_iters // max_epochs if max_epochs else None
        self.curves = curves.Curves(work_dir, self.epoch_length, scores_only=not with_curves)
        self.all = self._merge()
        self.metric = curves.main_metric(self.all, work_dir)
        # Pairs of an iteration and the main score.
        self.results = [(iteration, scores[self.metric]) for iteration, scores in self.all.items()
                        if self.metric in scores]
        self.last = self.results[-1] if self.results else None
        rule = rule_for(self.metric or '')  # None if the name does not tell whether more is better
        self.best = (max if rule == 'greater' else min)(
            (each for each in self.results if rule and math.isfinite(each[1])),
            key=lambda each: each[1], default=None)

    def _merge(self) -> curves.Scores:
        """The log tells only roughly when a validation ran, so its row gives way to a record."""
        recorded: curves.Scores = {}
        for each in self._validations:  # one iteration may have several, as with two EvalHooks
            for name, score in each.scores.items():
                recorded.setdefault(each.iteration, {})[name] = curves.bounded(score)
        first = min((each.iteration for each in self._validations), default=math.inf)
        last = max((each.iteration for each in self._validations), default=0)
        earlier = list(recorded.values())
        logged = {iteration: scores for iteration, scores in self.curves.scores.items()
                  if not first <= iteration <= last and not _repeats(scores, earlier)}
        return dict(sorted({**logged, **recorded}.items()))

    def brief(self) -> dict[str, Any]:
        """What the table of `status` shows."""
        return {'metric': (self.metric or '').rpartition('/')[2][-100:],
                'last': f'{self.last[1]:.4g}' if self.last else '',
                'best': f'{self.best[1]:.4g}' if self.best else '',
                'pending': len(self.pending), 'missing': len(self.missing), 'stamp': self._stamp}


def _repeats(scores: dict[str, float], recorded: list[dict[str, float]]) -> bool:
    """Whether this row of the log is the first or the last record, logged early or late."""
    return any(all(math.isclose(score, each.get(name, math.nan), abs_tol=1e-5)  # MMCV rounds
                   for name, score in scores.items()) for each in recorded[:1] + recorded[-1:])


def _stamp(work_dir: Path) -> str:
    with contextlib.suppress(OSError):
        stat = (work_dir / records.NAME).stat()
        return f'{stat.st_size} {stat.st_mtime_ns}'
    return ''


def brief(work_dir: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Takes it from these fields of `status.json` if it is current there, which is much faster."""
    stored = fields.get(_FIELD)
    if stored and shapes.fault(stored, _SHAPE) is None and stored['stamp'] == _stamp(work_dir):
        return stored
    return RunScores(work_dir, fields.get('max_iters', 0), fields.get('max_epochs')).brief()


class ScoreReporter(Listener):
    """Keeps the brief in `status.json`, so that `status` need not read the logs of many runs."""

    def __init__(self, run: Any) -> None:
        self._brief: dict[str, Any] | None = None
        self._took = self._due = 0.0
        self._trained = False

    def on_validation_end(self, run: Any, metrics: dict[str, Any]) -> None:
        self._brief = run.status_fields[_FIELD] = None  # MMCV logs the scores later than this

    def on_step_end(self, run: Any, step: Step) -> None:
        self._trained = True
        if (self._brief is None or self._brief['pending']) and time.monotonic() >= self._due:
            self._refresh(run)

    def on_close(self, run: Any) -> None:
        if self._trained and self._took < _LONGEST_READING_AT_THE_END:
            self._refresh(run)

    def _refresh(self, run: Any) -> None:
        if not run.ranks.is_main:
            self._due = math.inf
            return
        began = time.monotonic()
        if self._brief is None or self._brief['stamp'] != _stamp(run.work_dir):
            with contextlib.suppress(OSError):  # `status` then reads the files itself
                self._brief = run.status_fields[_FIELD] = RunScores(
                    run.work_dir, run.max_iters, run.max_epochs).brief()
            self._took = time.monotonic() - began
        self._due = began + _TRAINING_PER_READING * (time.monotonic() - began)
