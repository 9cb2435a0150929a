"""Compares the records of steps that were trained before a stop and again after it."""
from __future__ import annotations

import math
import re
from typing import Iterator, NamedTuple, Sequence

from ...base.text import name_some
from .steps import Record

IDENTICAL, CLOSE, DIFFERS = 'identical', 'close', 'differs'
_UPDATE_TOLERANCE = 0.05
_RATE_TOLERANCE = 1e-3  # a hook may compute a rate from the losses
_ROUNDING_OF_DATA = 1e-6
_ROUNDING_OF_A_WEIGHT = 2.0**-21  # four units in the last place of a float32


class Noise(NamedTuple):
    """The share by which the losses may differ when only kernels vary."""

    same_weights: float
    later: float
    # If True, equal samples of the weights are taken for equal weights. On a GPU, the last bit of
    # a weight that was not sampled can change a matching of targets, and so the loss.
    trusts_samples: bool


ON_A_CPU = Noise(1e-4, 0.02, True)
ON_A_GPU = Noise(1e-3, 0.25, False)
COARSE = Noise(0.02, 0.25, False)


class Verdict(NamedTuple):
    word: str
    first: int  # iterations count from 1. With `differs`, this is the first one that does
    last: int
    rank: int = 0
    what: str = ''  # a clause about what differs


class _Gap(NamedTuple):
    order: float  # what arises earlier in a step has a lower one, and may cause the rest
    what: str


def _same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))


def _distances(before: Record, after: Record) -> dict[str, float]:
    """Measures each loss that is not the same. A loss that only one record has is ignored."""
    pairs = ((name, value, after['losses'][name]) for name, value in before['losses'].items()
             if name in after['losses'])
    return {name: abs(one - other) if math.isfinite(one - other) else math.inf
            for name, one, other in pairs if not _same(one, other)}


def loss_gap(before: Record, after: Record) -> float:
    """Returns the gap as a share of all losses, so that a small term cannot make it large."""
    size = sum(abs(value) for record in (before, after) for value in record['losses'].values()
               if math.isfinite(value)) / 2
    distance = sum(_distances(before, after).values())
    return distance / size if size else distance


def _same_weights(one: list[list[float]], other: list[list[float]]) -> bool:
    return repr(one) == repr(other)  # as text, so that a NaN equals itself


def _updates_differ(before: Record, after: Record) -> bool:
    """A few weights always may: where a gradient is only rounding error, Adam magnifies it."""
    moved = differing = 0
    for start, one, other in zip(before['weights_before'], before['weights'], after['weights']):
        if len(start) == len(one) == len(other) and (start != one or start != other):
            moved += 1
            differing += math.dist(one, other) > (
                _UPDATE_TOLERANCE * max(math.dist(start, one), math.dist(start, other))
                + _ROUNDING_OF_A_WEIGHT * math.hypot(*start))
    return differing > moved / 4


def _variances_differ(before: Record, after: Record, tolerance: float) -> bool:
    return sum(len(one) == len(other) and math.dist(one, other) > tolerance * math.hypot(*one)
               for one, other in zip(before['variances'], after['variances'])
               ) > len(before['variances']) / 4


def _data_differs(before: Record, after: Record, path: str) -> bool:
    """Another kind of CPU may round an augmentation in another way."""
    if after['batch'].get(path) in (None, before['batch'][path]):
        return False
    if path not in before['sums'] or path not in after['sums']:
        return True
    (one, scale), (other, _) = before['sums'][path], after['sums'][path]
    return not abs(one - other) <= _ROUNDING_OF_DATA * scale


def _field(path: str) -> str:
    return re.sub(r'\[\d+\]', '', path) or 'the batch'


class _Comparison:
    """Takes the steps in order, since what one showed decides how strict the next can be."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self.identical = True
        self._updated = False
        self._unread: set[str] = set()  # fields of the batch that differed, and changed no loss

    def take(self, pairs: Sequence[tuple[Record, Record]]) -> list[tuple[_Gap, int]]:
        """Takes one step of all ranks. Returns what noise does not explain, with its rank."""
        same_losses = not any(_distances(*pair) for pair in pairs)
        gaps = [(gap, rank) for rank, pair in enumerate(pairs)
                for gap in self._gaps(*pair, same_losses)]
        self.identical &= same_losses and all(
            before['rates'] == after['rates'] and _same_weights(before[key], after[key])
            for before, after in pairs for key in ('weights', 'variances'))
        self._updated |= any(not before['weights'] or not _same_weights(
            before['weights_before'], before['weights']) for before, _ in pairs)
        return gaps

    def _gaps(self, before: Record, after: Record, same_losses: bool) -> Iterator[_Gap]:
        if before['indices'] != after['indices']:
            yield _Gap(0, f'the samples were {before["indices"]} before the stop, and are '
                          f'{after["indices"]} now')
        strict = not self._updated or (self.identical and self._noise.trusts_samples)
        share = loss_gap(before, after)
        fields = {_field(path): value for path, value in before['batch'].items()
                  if _data_differs(before, after, path) and _field(path) not in self._unread}
        names = name_some(sorted(fields), 4)
        # One number for each sample may be the time that it took to load, or its worker.
        all_flat = all(',' not in value for value in fields.values())
        if before['losses'] and (same_losses or (strict and all_flat)):
            self._unread.update(fields)
        elif fields:
            yield _Gap(1, f'the same indices gave other data, in {names}')
        for name, old in before['rates'].items():
            new = after['rates'].get(name, old)
            if not _same(old, new) and (
                    self.identical or not math.isclose(old, new, rel_tol=_RATE_TOLERANCE)):
                yield _Gap(2, f'{name} was {old} before the stop, and is {new} now')
        if share > (self._noise.same_weights if strict else self._noise.later):
            distances = _distances(before, after)
            # A term says more than the total does.
            name = max(distances, key=lambda name: (name.rpartition('.')[2] != 'loss',
                                                    distances[name]))
            yield _Gap(3 + 1 / (1 + share), (
                f'{name} was {before["losses"][name]:.7g} before the stop, and is '
                f'{after["losses"][name]:.7g} now'
                + (f', and the batch differs in {names}' if fields else ', with the same batch')))
        if strict and _variances_differ(before, after, self._noise.same_weights):
            yield _Gap(4.5, 'the norm layers got other inputs from the same batch')
        if strict and same_losses and _same_weights(
                before['weights_before'], after['weights_before']
        ) and _updates_differ(before, after):
            yield _Gap(5, 'the losses are the same, but the weights were updated in another way')


def compare(before: Sequence[Sequence[Record]], after: Sequence[Sequence[Record]],
            noise: Noise) -> Verdict | None:
    """Each has, for each rank, the records from the first step after the checkpoint on.

    It compares as far as all ranks have both records, and as far as RecoveryHook did the same in
    both launches. Returns None if that leaves no step.
    """
    comparison, verdict = _Comparison(noise), None
    for pairs in zip(*(zip(*records) for records in zip(before, after))):
        if any(old.get(key) != new.get(key) for old, new in pairs
               for key in ('iteration', 'skipped', 'incidents')):
            break
        iteration, gaps = pairs[0][0]['iteration'], comparison.take(pairs)
        if gaps:
            gap, rank = min(gaps, key=lambda each: (each[0].order, each[1]))
            return Verdict(DIFFERS, iteration, iteration, rank, gap.what)
        verdict = Verdict(IDENTICAL if comparison.identical else CLOSE,
                          verdict.first if verdict else iteration, iteration)
    return verdict
