"""Finds the rank that the others wait for."""
from __future__ import annotations

import statistics
from typing import Mapping, NamedTuple

from . import phases, units

# All ranks take equally long for a step, so only its parts tell. A model may also make ranks wait
# for each other inside the second group (SyncBatchNorm), which is why it is asked last.
_OWN_WORK = (('data', 'to_device', 'hooks', 'optimizer'), ('forward', 'backward'))
_LEAST_SHARE = 0.15
_LEAST_SECONDS = 0.002


class Straggler(NamedTuple):
    rank: int
    phase: str
    seconds: float
    usual: float

    def __str__(self) -> str:
        return (f'Rank {self.rank} holds the others up: {phases.STEP[self.phase]} takes it '
                f'{units.interval(self.seconds)} a step, against {units.interval(self.usual)} '
                'on the others')


def find(means: Mapping[int, Mapping[str, float]]) -> Straggler | None:
    """`means` has each rank's seconds a step in each phase."""
    if len(means) < 2:
        return None
    step = statistics.median(sum(each.values()) for each in means.values())
    for group in _OWN_WORK:
        suspects = []
        for phase in group:
            *others, (seconds, rank) = sorted((each.get(phase, 0), rank)
                                              for rank, each in means.items())
            suspects.append(Straggler(rank, phase, seconds,
                                      statistics.median(time for time, _ in others)))
        worst = max(suspects, key=lambda suspect: suspect.seconds - suspect.usual)
        if worst.seconds - worst.usual >= max(_LEAST_SHARE * step, _LEAST_SECONDS):
            return worst
    return None
