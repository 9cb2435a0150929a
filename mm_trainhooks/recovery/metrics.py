"""Lets training go on when a metric raises."""
from __future__ import annotations

import re
import traceback
from typing import Any

from ..base.patching import Patches
from ..run.events import Listener
from ..run.metrics import Metrics, Scoring
from ..run.protocol import Run
from . import ledger
from .blame import describe
from .budgets import Budgets, RecoveryError
from .ledger import Incident, Ledger


def _names(incident: Incident, metric: str) -> bool:
    """`CocoMetric` stands for `CocoMetric (coco)`, and `CocoDataset` for `CocoDataset.evaluate`."""
    return incident.source is None or incident.source.lower() in (
        metric.lower(), re.split('[ .]', metric.lower())[0])


class MetricGuard(Scoring, Listener):
    def __init__(self, run: Run, record: Ledger, budgets: Budgets) -> None:
        self._run, self._ledger, self._budgets = run, record, budgets
        self._patches = Patches()
        self._stop: str | None = None
        self._metrics: list[str] = []  # of this validation

    def on_validation_begin(self, run: Run) -> None:
        self._patches.undo()
        self._metrics = []
        run.shared(Metrics).guard(self, self._patches)

    def withholds(self, metric: str) -> bool:
        """A score can steer the learning rate, so a run that reproduces this one lacks it too."""
        self._metrics.append(metric)
        listed = any(_names(each, metric)
                     for each in self._ledger.at(self._run.position.iter, 'metric'))
        if listed:
            self._run.say(f'RecoveryHook goes without {metric} here, as {ledger.NAME} has it.')
        return listed

    def note(self, metric: str, error: Exception, iteration: int | None = None) -> None:
        """`iteration` is that of the validation, if training has gone on since."""
        run, iteration = self._run, max(iteration or self._run.position.iter, 1)
        trace = ''.join(traceback.format_exception(type(error), error, error.__traceback__))
        run.logger.error(f'RecoveryHook: {metric} raised after iteration {iteration}, on rank '
                         f'{run.ranks.rank}, so there is no such score.\n{trace}')
        with self._ledger.editing() as incidents:
            if not any(each.source == metric and each.covers(iteration)
                       for each in ledger.in_force(incidents, 'metric')):
                self._stop = self._budgets.admit(incidents, Incident(
                    'metric', [(iteration, iteration)], run.ranks.rank, source=metric,
                    error=describe(error))) or self._stop

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self._patches.undo()
        for each in self._ledger.at(run.position.iter, 'metric') if self._metrics else ():
            if not any(_names(each, metric) for metric in self._metrics):
                run.warn(f'{ledger.NAME} has "{each}", but this validation has only '
                         f'{", ".join(self._metrics)}.')
        self.check_budget()

    def check_budget(self) -> None:
        if self._stop:
            raise RecoveryError(self._stop)

    def on_close(self, run: Run) -> None:
        self._patches.undo()
