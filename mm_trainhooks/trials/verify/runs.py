"""The launches of `verify`: two straight runs, and one with stops."""
from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ...base.arguments import UsageError
from ..launch import TrainingCommand
from .coverage import describe_stop
from .differences import Finding, Trace, repeats_itself
from .itinerary import Itinerary
from .operations import varying_operations

_MOST_STOPS = 3  # see Itinerary
_MOST_OVERLAP = 5


class Runs:
    def __init__(self, command: TrainingCommand, iterations: int, scratch: Path) -> None:
        self._command, self._iterations, self._scratch = command, iterations, scratch
        self.tour_failure: str | None = None
        self.inexact: dict[str, None] = {}  # the interrupted run's reasons, in order
        self.outcome = self._train_straight()
        self.route = Itinerary(**self.outcome['itinerary'])
        self._launch('again', 'Training them again')
        straight, again = Trace(scratch / 'straight'), Trace(scratch / 'again')
        # If straight runs differ, a resume can be compared only with its own run, past the stop.
        validated = self._train_with_stops(
            0 if repeats_itself(straight, again) else min(iterations // 2, _MOST_OVERLAP))
        interrupted = Trace(scratch / 'interrupted')
        self.traces = straight, again, interrupted
        self.stops = [describe_stop(interrupted, stop, self.route, stop in validated)
                      for stop in interrupted.stops]
        if not self.stops:
            raise UsageError(f'there was no point to stop at within {len(straight)} iterations, '
                             'as happens while gradients are accumulated; raise --iters')
        if len({len(trace) for trace in self.traces}) > 1:
            raise UsageError(f'the runs trained {", ".join(str(len(t)) for t in self.traces)} '
                             'iterations; if a hook ends training early, lower --iters')

    def _launch(self, name: str, news: str, key: str = 'first', overlap: int = 0,
                operations_until: int | None = None) -> dict[str, Any]:
        print(f'{news} ...', flush=True)
        return self._command.launch(
            self._scratch / name, 'verify', iterations=self._iterations, launch_key=key,
            interrupt=name == 'interrupted', tour=self.tour_failure is None, overlap=overlap,
            operations_until=operations_until)

    def _train_straight(self) -> dict[str, Any]:
        folder = self._scratch / 'straight'
        try:
            return self._launch('straight', f'Training {self._iterations} iterations, then a few '
                                            'after a validation and in the last epoch')
        except UsageError as error:
            # On MMCV 1.x a validation may come before its iteration is recorded.
            if len(Trace(folder)) < max(self._iterations - 1, 1):
                raise
            lines = str(error).splitlines()
            self.tour_failure = next((line for line in lines if re.search(r'\w+Error: ', line)),
                                     lines[-1])
        folder.rename(self._scratch / 'failed')
        return self._launch('straight', 'That failed after the first iterations; training only '
                                        'those')

    def _train_with_stops(self, overlap: int) -> set[int]:
        """Returns the stops that came just after a validation."""
        news, key, validated = 'Training them a third time, with stops', 'first', set()
        for number in range(2, 3 + _MOST_STOPS):
            outcome = self._launch('interrupted', news, key, overlap)
            self.inexact.update(dict.fromkeys(outcome['inexact']))
            if outcome['finished']:
                break
            stop = outcome['iteration']
            validated |= {stop} if outcome['validated'] else set()
            news, key = 'Resuming ' + describe_stop(Trace(self._scratch / 'interrupted'), stop,
                                                    self.route, stop in validated), f'no. {number}'
        return validated

    def varying_operations(self, finding: Finding) -> list[str]:
        """Two more runs, up to the step in which the straight ones first differed."""
        if self.outcome['compiled']:
            return []
        try:
            for name, news in (('traced', 'Looking for the operation that varies'),
                               ('traced_again', 'Looking a second time')):
                self._launch(name, news, operations_until=finding.step)
        except UsageError as error:
            print(f'That failed, so no operation is named: {str(error).splitlines()[-1]}')
            return []
        return varying_operations(self._scratch / 'traced', self._scratch / 'traced_again',
                                  len(self.traces[0].ranks), finding.in_forward)
