"""Gathers what the files of a work dir say about its run, for `status` and `report`."""
from __future__ import annotations

import functools
import time
from pathlib import Path
from typing import Any

from ..base.arguments import describe_duration
from ..recovery import ledger
from ..sanity import findings
from ..validation.summary import RunScores

_CHECKS = {'identical': 'identical (a step that was trained twice gave the same bits)',
           'close': 'close (a step that was trained twice gave nearly the same result)',
           'differs': 'differs (a step that was trained twice gave another result; see the log)'}


class Overview:
    """`fields` are those of `status.json`, and are empty if the run has no such file."""

    def __init__(self, work_dir: Path, fields: dict[str, Any], with_curves: bool = False) -> None:
        self.work_dir, self.fields, self._with_curves = work_dir, fields, with_curves
        self.incidents_error: str | None = None
        try:
            self.incidents = ledger.read(work_dir)
        except (ledger.LedgerError, OSError) as error:
            self.incidents, self.incidents_error = [], str(error)
        self.findings = findings.read(work_dir)

    @functools.cached_property
    def scores(self) -> RunScores:
        """Reads the whole log."""
        return RunScores(self.work_dir, self.fields.get('max_iters', 0),
                         self.fields.get('max_epochs'), self._with_curves)

    @property
    def percent(self) -> int:
        """Rounded down, so that only a run that is done has 100."""
        return 100 * self.fields['iter'] // self.fields['max_iters']

    @property
    def seconds_left(self) -> float | None:
        rate = self.fields.get('seconds_per_iter')
        return (rate * max(self.fields.get('max_iters', 0) - self.fields['iter'], 0) if rate
                else None)

    @property
    def time_left(self) -> str:
        left = self.seconds_left
        return describe_duration(left) if left and self.fields['state'] != 'cancelled' else ''

    def when(self, iteration: int) -> str:
        length = self.scores.epoch_length
        return (f'epoch {iteration // length}' if length and not iteration % length
                else f'iteration {iteration}')

    def rows(self) -> list[tuple[str, str]]:
        """Labels and texts, for one run."""
        rows, scores = self._state_rows() if self.fields else [], self.scores
        for label, result in (('last score', scores.last), ('best score', scores.best)):
            rows.append((label, result
                         and f'{scores.metric} {result[1]:.4g}, after {self.when(result[0])}'))
        pending, saved = ', '.join(map(str, scores.pending)), scores.seconds_saved
        rows += [('pending', pending and f'the scores of {pending}'),
                 *(('no score', f'{each}: {each.reason}') for each in scores.missing[-3:]),
                 ('time saved', saved >= 1
                  and f'{describe_duration(saved)}, by computing metrics in the background'),
                 ('resumes', _CHECKS.get(self.fields.get('resume_check') or '')),
                 ('incidents', self.incidents_error or ledger.summary(self.incidents)),
                 ('the latest', self.incidents and self.incidents[-1]),
                 *(('finding', each.message) for each in self.findings)]
        return [(label, str(text)) for label, text in rows if text]

    def _state_rows(self) -> list[tuple[str, Any]]:
        fields = self.fields
        progress = f'iteration {fields["iter"]}'
        if fields.get('max_iters'):
            progress += f' of {fields["max_iters"]} ({self.percent}%)'
        if fields.get('max_epochs'):
            progress += f', {fields["epoch"]} of {fields["max_epochs"]} epochs done'
        running = fields['state'] == 'running'
        return [
            ('state', fields['state'] + (f' ({fields["reason"]})' if fields.get('reason') else '')
             + (', and requeued' if fields.get('requeued') else '')),
            ('progress', progress),
            ('time left', self.time_left and f'{self.time_left} of training'),
            ('suspends in', running and fields.get('deadline')
             and describe_duration(max(fields['deadline'] - time.time(), 0))),
            ('checkpoint', fields.get('checkpoint') or 'none yet'),
            ('last save', fields.get('save_error')),
            ('launches', fields.get('launches')),
            ('process', running and f'{fields.get("pid")} on {fields.get("host")}')]
