"""Tells a loss that has risen and stays up from one that is noisy, small or on a new schedule."""
from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from statistics import median
from typing import Any, Iterable, Mapping, NamedTuple

ROSE = 'the loss rose'  # so begins a rise's description in the ledger
# All in updates.
PATIENCE = 50  # a rise is judged over so many, of which four in five must be high
MEMORY = 150  # those before the last PATIENCE give the level
LOOKBACK = 2 * PATIENCE  # an onset is never older when its rise is found
LONGEST_PROBATION = 250  # a rise may take so many more to end by itself, as a hard scene does
_LONG_MEMORY = 1000
_VAST = 10  # times as far above the level as the bar is; no scene is that hard
_LEAST_FOR_A_LEVEL = 20
_GAP = 5
_BLOCK = 10
_NEGLIGIBLE = 0.05  # as a share of the loss


class Update(NamedTuple):
    iteration: int
    loss: float
    rate: float
    opens_epoch: bool


class Rise(NamedTuple):
    onset: int  # the iteration in which the loss left its level
    established: int  # from which it was mostly above the bar
    level: float
    height: float
    bar: float
    with_epoch: bool  # it was high from the first update of an epoch on
    at_once: bool  # its first high loss was already about as high as the later ones

    def __str__(self) -> str:
        return f'{ROSE} from {self.level:.4g} to {self.height:.4g} at iteration {self.onset}'


class LossWatch:
    """Ranks that note the same updates reach the same verdicts."""

    def __init__(self, spike: float) -> None:
        self._spike = spike
        self._updates: deque[Update] = deque(maxlen=MEMORY)
        self._terms: deque[tuple[int, dict[str, Any]]] = deque(maxlen=MEMORY // _BLOCK)
        self._blocks: deque[float] = deque(maxlen=_LONG_MEMORY // _BLOCK)  # their median losses
        self._bar = -math.inf  # as it last was
        self._held: Rise | None = None
        self._held_for = 0
        self._count = 0
        self._highest: float | None = None  # of all levels so far

    def note(self, update: Update, terms: Mapping[str, Any]) -> Rise | None:
        """`terms` are kept as they are, and not read from their device unless the loss rises."""
        self._updates.append(update)
        self._count += 1
        if self._count % _BLOCK == 0:
            self._blocks.append(median(self._latest(_BLOCK)))
            self._terms.append((update.iteration, {
                name: value.detach() if hasattr(value, 'detach') else value
                for name, value in terms.items() if 'loss' in str(name)}))
        elif update.loss <= self._bar:
            return None
        return None if self._held else self._find_rise()

    def _latest(self, count: int) -> list[float]:
        return [each.loss for each in itertools.islice(reversed(self._updates), count)]

    def _find_rise(self) -> Rise | None:
        updates = list(self._updates)
        before, recent = updates[:-PATIENCE], updates[-PATIENCE:]
        if len(before) < _LEAST_FOR_A_LEVEL:
            return None
        losses = sorted([each.loss for each in before])
        level = losses[len(losses) // 2]
        highest = level if self._highest is None else max(level, self._highest)
        if len(before) >= PATIENCE:  # the first few losses of a run may be vast
            self._highest = highest
        # Near zero, or across it, a multiple of the level says nothing. The noise still does, and
        # so does the way that the loss has come down.
        unit = max(abs(level), losses[len(losses) * 3 // 4] - losses[len(losses) // 4],
                   (highest - level) / 10)
        self._bar = bar = level + (self._spike - 1) * unit
        if updates[-1].loss <= bar or not unit:
            return None
        # In a stream of scenes, the last few may all have been easy.
        usual = median(list(self._blocks)[:-PATIENCE // _BLOCK] or [level])
        bar = max(bar, usual + (self._spike - 1) * abs(usual))
        if median(each.rate for each in recent) > 2 * median(each.rate for each in before):
            bar = max(bar, highest + abs(highest))  # a restart may undo all that was gained
        high = [each.loss > bar for each in recent]
        if sum(high) < 0.8 * PATIENCE or sum(high[-10:]) < 8:
            return None
        start = first = len(before) + next(
            number for number, each in enumerate(high) if each and sum(high[number:number + 5]) > 2)
        for number in reversed(range(max(len(updates) - LOOKBACK, 0), start)):
            # Back along a slope, and across the few batches that even spoilt weights get right.
            if number < first - _GAP:
                break
            if updates[number].loss > (level + unit if number == first - 1 else bar):
                first = number
        height = median(each.loss for each in recent)
        share = (updates[start].loss - level) / (height - level)
        return Rise(updates[first].iteration, updates[start].iteration, level, height, bar,
                    updates[start].opens_epoch, 1 / self._spike < share < self._spike)

    def hold(self, rise: Rise) -> None:
        """Put a rise on probation: `lasting` tells whether it stays."""
        self._held, self._held_for = rise, 0

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def lasting(self, probation: int) -> Rise | None:
        """Call this after each update. It returns the rise once that has outlasted `probation`."""
        rise = self._held
        if rise is None:
            return None
        height = median(self._latest(PATIENCE))
        self._held_for += 1
        if height <= rise.bar:
            self._held = None
            return None
        vast = height - rise.level > _VAST * (rise.bar - rise.level)
        still_high = median(self._latest(_BLOCK)) > rise.bar
        return rise if still_high and (vast or self._held_for > probation) else None

    def began_to_rise(self, iteration: int) -> int:
        """Where the losses that led up to a failure at `iteration` left their level."""
        if self._held:
            return self._held.onset
        updates = list(self._updates)
        level = median(each.loss for each in updates) if updates else 0
        for each in reversed(updates[-LOOKBACK:]):
            if each.loss <= level + (self._spike - 1) * abs(level):
                break
            iteration = each.iteration
        return iteration

    def explain(self, rise: Rise) -> str | None:
        """Why this is a change of what is trained, and no divergence."""
        old = _shares(terms for at, terms in self._terms if at < rise.onset)
        new = _shares(terms for at, terms in self._terms if at >= rise.onset)
        late = [name for name, share in new.items() if share > _NEGLIGIBLE > abs(old[name])]
        if late and rise.height * (1 - sum(new[name] for name in late)) <= rise.bar:
            return f'{", ".join(late)} switched on'
        if rise.with_epoch:
            return 'it jumped with a new epoch, as when a hook switches something'
        return None

    def accept(self, rise: Rise) -> None:
        """Take the risen loss for the level."""
        while self._updates[0].iteration < rise.onset:
            self._updates.popleft()
        self._blocks.clear()

    def state_dict(self) -> dict[str, Any]:
        return {'updates': list(map(tuple, self._updates)), 'count': self._count,
                'highest': self._highest, 'blocks': list(self._blocks),
                'bar': self._bar if math.isfinite(self._bar) else None,
                'held': self._held and tuple(self._held), 'held_for': self._held_for,
                'terms': [(at, _as_numbers(terms)) for at, terms in self._terms]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._updates = deque((Update(*each) for each in state['updates']), MEMORY)
        self._terms = deque(state['terms'], self._terms.maxlen)
        self._count, self._highest = state['count'], state['highest']
        # Checkpoints of formats 1 and 2 have none of the following.
        self._blocks = deque(state.get('blocks', ()), self._blocks.maxlen)
        self._bar = -math.inf if state.get('bar') is None else state['bar']
        self._held = Rise(*state['held']) if state.get('held') else None
        self._held_for = state.get('held_for', 0)


def _as_numbers(terms: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in terms.items():
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            continue  # a model may log anything
    return numbers


def _shares(samples: Iterable[Mapping[str, Any]]) -> Any:
    sums: Any = Counter()
    for terms in samples:
        sums.update(_as_numbers(terms))
    total = sums.pop('loss', 0)
    return Counter({name: value / total for name, value in sums.items()} if total else {})
