"""Finds the rank that the others wait for."""
from __future__ import annotations

import statistics
from typing import Mapping, NamedTuple

from ..base import units
from . import phases

# All ranks take equally long for a step, so only its parts tell. A model may also make ranks wait
# for each other inside the later groups (SyncBatchNorm), which is why they are asked last.
_OWN_WORK = (('data', 'to_device', 'hooks', 'optimizer'), ('forward', 'backward'), ('step',))
_LEAST_SHARE = 0.15
_LEAST_SECONDS = 0.002
_LEAST_DELAY = 0.3  # seconds in all; over a few short steps, one log line would make a straggler


class Straggler(NamedTuple):
    rank: int
    phase: str
    seconds: float
    usual: float

    def __str__(self) -> str:
        return (f'Rank {self.rank} holds the others up: {phases.STEP[self.phase]} takes it '
                f'{units.interval(self.seconds)} a step, against {units.interval(self.usual)} '
                'on the others')


def without_waits_for_rank_0(means: Mapping[int, Mapping[str, float]]
                             ) -> dict[int, dict[str, float]]:
    """Rank 0 saves and evaluates apart from its steps; the others wait for that inside theirs."""
    levelled = {rank: dict(each) for rank, each in means.items()}
    for each in levelled.values():
        excess = sum(each.values()) - sum(means[0].values())
        longest = sorted(each, key=lambda phase: means[0].get(phase, 0) - each[phase])[:1]
        for phase in ('sync', 'loss', *longest):
            waited = min(excess, each.get(phase, 0))
            if waited > 0:
                each[phase] -= waited
                excess -= waited
    return levelled


def find(means: Mapping[int, Mapping[str, float]], steps: int) -> Straggler | None:
    """`means` has each rank's seconds a step in each phase, over that many `steps`."""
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
        if worst.seconds - worst.usual >= max(_LEAST_SHARE * step, _LEAST_SECONDS,
                                              _LEAST_DELAY / steps):
            return worst
    return None
