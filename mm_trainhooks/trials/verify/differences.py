"""Compares the traces of two straight runs and an interrupted one, and explains what differs."""
from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any, Dict, Iterator, NamedTuple, Sequence

from ...base.text import name_some
from ...resume.check import comparing
from .step_trace import trace_path
from .transform_trace import unrepeatable_transforms

Record = Dict[str, Any]
# In the order in which they arise in a step: each can be the cause of those after it.
_ASPECTS = ('weights_before', 'indices', 'batch', 'rates', 'losses', 'weights')
KEEP_STATE = ('AutoResumeHook saves such attributes unless it has carry=False. If its log names '
              'one that it cannot save, keep that in tensors, arrays, numbers and containers of '
              'those.')
_HIDDEN_STATE = ('No attribute of a module, a hook or the runner was lost, so look for state in a '
                 'global, a class, a closure or the optimizer, or for a name given to `forget`.')
KERNELS = 'kernels that are not deterministic'
_ROUNDING = 1e-6  # of the losses, from a forward pass that was not seen to vary
_NOISE_MARGIN = 30  # one step of three runs gives only a rough size of the noise
_DETERMINISM = ('Ask for deterministic kernels, with randomness.deterministic=True on MMEngine or '
                '--deterministic on MMCV 1.x, and turn cudnn_benchmark off. Custom CUDA operators '
                'may have no such mode.')


class Trace:
    """What one run recorded, over all its launches."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = itertools.takewhile(Path.exists,
                                    (trace_path(folder, rank) for rank in itertools.count()))
        self.ranks: list[list[Record]] = []
        # By the number of steps before a stop: each rank's steps past it, which were trained again.
        self.overlaps: dict[int, list[list[Record]]] = {}
        for path in paths:
            steps: list[Record] = []
            for record in map(json.loads, path.read_text().splitlines()):
                number = record['summary']['iteration'] - 1
                if number < len(steps):
                    self.overlaps.setdefault(number, []).append(steps[number:])
                steps[number:] = [record]
            self.ranks.append(steps)

    def __len__(self) -> int:
        return min(map(len, self.ranks), default=0)

    @property
    def stops(self) -> list[int]:
        """How many steps came before each resume."""
        return [number for number in range(1, len(self))
                if self.ranks[0][number]['first_of_launch']]


class Finding(NamedTuple):
    step: int  # from 0
    rank: int
    source: str
    details: list[str]
    in_forward: bool = False


class _Place(NamedTuple):
    step: int
    rank: int
    aspect: str


def _changed(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


def _differing(one: Trace, other: Trace) -> Iterator[_Place]:
    for step in range(min(len(one), len(other))):
        for aspect in _ASPECTS:
            for rank, (ours, theirs) in enumerate(zip(one.ranks, other.ranks)):
                if ours[step][aspect] != theirs[step][aspect]:
                    yield _Place(step, rank, aspect)


def _first_differing_call(one: Record, other: Record) -> tuple[str, str] | None:
    """The name and the description of the module that computed it."""
    sums = {event: checksum for event, _, _, checksum in one['calls']}
    return next(((name, author) for event, name, author, checksum in other['calls']
                 if sums.get(event, checksum) != checksum), None)


def repeats_itself(one: Trace, other: Trace) -> bool:
    return next(_differing(one, other), None) is None


def _summaries(ranks: Sequence[Sequence[Record]], start: int = 0) -> list[list[Record]]:
    return [[record['summary'] for record in steps[start:]] for steps in ranks]


class Comparison:
    def __init__(self, straight: Trace, again: Trace, interrupted: Trace,
                 usual_noise: comparing.Noise) -> None:
        self._straight, self._again, self._interrupted = straight, again, interrupted
        self._stops = interrupted.stops
        unrepeatable = list(_differing(straight, again))
        self.without_stop = self._explain(unrepeatable[0], again) if unrepeatable else None
        # With kernels that aren't deterministic, samples and rates can still be compared.
        noisy = {place.aspect for place in unrepeatable}
        place = next((place for place in _differing(straight, interrupted)
                      if place.aspect not in noisy), None)
        if place is not None and place.step < self._stops[0]:  # a third straight run, so far
            self.without_stop = self.without_stop or self._explain(place, interrupted)
            place = None
        self.after_stop = self._weights_not_restored(place) or (
            None if place is None else self._explain(place, interrupted))
        # Why the straight runs' differences are not all due to kernels, if the first one is.
        self.beyond_kernels: str | None = None
        if self.without_stop is not None and self.without_stop.source == KERNELS:
            noise = self._measure_noise(self.without_stop.step, usual_noise)
            self.after_stop = self.after_stop or self._overlap_differs(noise)
            data = next((each for each in unrepeatable if each.aspect in ('indices', 'batch')),
                        None)
            if data is not None:
                self.beyond_kernels = ('the straight runs also load other data in iteration '
                                       f'{data.step + 1}')

    def _measure_noise(self, step: int, usual: comparing.Noise) -> comparing.Noise:
        """Up to this step, the runs had the same weights. So it shows the forward pass's noise."""
        runs = [self._straight, self._again, *[self._interrupted] * (step < self._stops[0])]
        pairs = [(one[step], other[step]) for first, second in itertools.combinations(runs, 2)
                 for one, other in zip(first.ranks, second.ranks)
                 if one[step]['weights_before'] == other[step]['weights_before']]
        gap = max((comparing.loss_gap(one['summary'], other['summary']) for one, other in pairs),
                  default=0)
        if gap > comparing.COARSE.same_weights:
            self.beyond_kernels = (f'the losses differ by {gap:.0%} with the same weights and '
                                   'batch, which is too much for rounding')
        if not gap and pairs and not any(_first_differing_call(*pair) for pair in pairs):
            return usual._replace(same_weights=_ROUNDING, trusts_samples=False)
        first = max(usual.same_weights, _NOISE_MARGIN * gap)
        return usual._replace(same_weights=first, later=max(usual.later, first))

    def _overlap_differs(self, noise: comparing.Noise) -> Finding | None:
        """Under noise, only the steps that one run trained twice start from the same weights."""
        trace = self._interrupted
        for stop, before in trace.overlaps.items():
            verdict = comparing.compare(_summaries(before), _summaries(trace.ranks, stop), noise)
            if verdict is not None and verdict.word == comparing.DIFFERS:
                step, rank = verdict.first - 1, verdict.rank
                lost = self.lost_state() or self._lost_attributes(rank, step)
                call = step == stop and noise.same_weights == _ROUNDING and _first_differing_call(
                    before[rank][0], trace.ranks[rank][step])
                return Finding(step, rank, 'lost state', [
                    f'One run trained this iteration twice: {verdict.what}.',
                    *([f'{call[1]} computed another result from the same inputs and weights.']
                      if call else []), *(_suspects(lost) or [_HIDDEN_STATE])])
        return None

    def lost_state(self) -> list[str]:
        """Attributes that a resume reset, and that could still matter later."""
        def lasting(name: str, rank: int) -> bool:
            one, again, resumed = (trace.ranks[rank][-1]['attributes'].get(name) for trace in (
                self._straight, self._again, self._interrupted))
            return one != resumed if one == again else self.without_stop is not None

        return list(dict.fromkeys(name for rank in range(len(self._straight.ranks))
                                  for name in self._lost_attributes(rank, len(self._straight))
                                  if lasting(name, rank)))

    def _lost(self, kind: str, rank: int, stop: int) -> list[str]:
        """What a stop made different."""
        (ours, again, theirs), (ours_next, again_next, theirs_next) = (
            [trace.ranks[rank][step][key] for trace in (
                self._straight, self._again, self._interrupted)]
            for step, key in ((stop - 1, kind), (stop, f'{kind}_before')))
        # Values that differed anyway can only be compared with themselves, across the stop.
        apart = {*_changed(ours, again), *_changed(ours, theirs), *_changed(ours_next, again_next)}
        moved = set(_changed(theirs, theirs_next)) - set(_changed(ours, ours_next))
        return [name for name in _changed(ours_next, theirs_next)
                if name not in apart or name in moved]

    def _lost_attributes(self, rank: int, up_to: int) -> list[str]:
        """Names the attributes that training had changed, unless the next step set them anew."""
        steps, names = self._straight.ranks[rank], []
        for stop in (stop for stop in self._stops if stop <= up_to):
            trained = set(_changed(steps[0]['attributes_untrained'],
                                   steps[stop]['attributes_before']))
            trained -= set(self._interrupted.ranks[rank][stop].get('scratch', ()))
            names += [name for name in self._lost('attributes', rank, stop) if name in trained]
        return list(dict.fromkeys(names))

    def _weights_not_restored(self, first: _Place | None) -> Finding | None:
        for stop, rank in itertools.product(self._stops, range(len(self._straight.ranks))):
            names = self._lost('weights', rank, stop)
            if names and (first is None or stop <= first.step):
                return Finding(stop, rank, 'model state', [
                    f'These were not the same after the resume as without it: {name_some(names)}.',
                    'Look for code that sets them when training or an epoch begins.'])
        return None

    def _explain(self, place: _Place, other: Trace) -> Finding:
        step, rank, aspect = place
        ours, theirs = self._straight.ranks[rank][step], other.ranks[rank][step]
        resumed = other is self._interrupted and step >= self._stops[0]
        lost = self._lost_attributes(rank, step) if resumed else []
        keys = _changed(ours[aspect], theirs[aspect])
        values = (f'{keys[0]}: {ours[aspect].get(keys[0])} in one run, '
                  f'{theirs[aspect].get(keys[0])} in the {"resumed one" if resumed else "other"}.')
        if aspect == 'indices':
            source, details = 'sample order', [
                values, 'Let the order depend on a seed and the epoch alone' + (
                    ', or give the sampler state_dict and load_state_dict.' if resumed else '.')]
        elif aspect == 'batch':
            source, details = 'augmentation', self._explain_batch(keys, other)
        elif aspect == 'rates':
            source, details = 'learning rate', [values, *_suspects(lost)]
        elif aspect == 'weights_before':
            source, details = 'model state' if step else 'initial weights', [
                f'These differ before the step: {name_some(keys)}.',
                *(_suspects(lost) or ["What sets them does not follow the run's seed."])]
        else:
            effect = values if aspect == 'losses' else f'These differ after it: {name_some(keys)}.'
            call = _first_differing_call(ours, theirs)
            source, details = _explain_step(call, effect, lost if resumed else None,
                                            aspect == 'losses')
            return Finding(step, rank, source, details, call is not None or aspect == 'losses')
        return Finding(step, rank, source, details)

    def _explain_batch(self, keys: list[str], other: Trace) -> list[str]:
        culprits = unrepeatable_transforms(self._straight.folder, other.folder)
        return [
            f'The same samples were loaded, and came out differently in: {name_some(keys, 4)}.',
            f'{name_some(culprits)} gave another result for the same input and the same seeds.'
            if culprits else 'No transform in a `pipeline` is the cause, so look at the dataset '
                             'and the collate function. If the list of samples comes from a set '
                             'or from a listing of files, sort it.',
            'Keep no counter or cache from one sample to the next. Draw from random, numpy.random '
            'or torch, or from a generator in an attribute: those are seeded for each sample.']


def with_operations(finding: Finding, operations: Sequence[str]) -> Finding:
    """The operations that vary say more than the weights or the loss that they changed."""
    return finding._replace(details=[*operations, *finding.details[2:]]) if operations else finding


def _suspects(lost: Sequence[str]) -> list[str]:
    return [f'The checkpoint does not hold: {name_some(lost)}.', KEEP_STATE] if lost else []


def _explain_step(call: tuple[str, str] | None, effect: str, lost: list[str] | None,
                  in_forward: bool) -> tuple[str, list[str]]:
    """The step had equal weights, batches and rates. `lost` is None if no stop came before it."""
    if call is not None:
        where = f'{call[1]} computed another result from the same inputs and weights.'
    elif in_forward:
        where = 'The forward pass computed another loss from the same batch and weights.'
    else:
        where = 'The losses were the same, so it arose in the backward pass or the update.'
    if lost is None:
        return KERNELS, [
            where, effect, _DETERMINISM, 'An unseeded generator in the model looks the same.']
    own = [name for name in lost if call is not None and name.startswith(f'{call[0]}.')]
    return 'model state' if call or in_forward else 'optimizer or hook state', [
        where, effect, *(_suspects(own or lost) or [_HIDDEN_STATE])]
