"""The place in the sampler's order, and the way back to it without loading a sample."""
from __future__ import annotations

import copy
import itertools
from array import array
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..base.patching import has_state
from . import stock_samplers
from .feed import Feed, Fetched
from .seeding import Seeds, generators_kept, reseed

_DONE = object()


class Cursor:
    """Counts batches as they are trained, not as workers fetch them.

    A pass is one iteration over the sampler: an epoch, or the whole run if the sampler is endless.
    """

    def __init__(self, loader: DataLoader, seeds: Seeds, seed_samples: bool,
                 not_exact: Callable[[str], None]) -> None:
        self.loader = loader
        self.seeds = seeds
        self._seed_samples = seed_samples
        self._not_exact = not_exact
        self._first_pass = 0  # of this loader
        # `verify` cuts passes short. This gives a pass's number of batches, or None for all.
        self.batches_in: Callable[[int], int | None] = lambda pass_number: None
        self.start_pass(0)

    @property
    def samplers(self) -> list[Any]:
        return stock_samplers.chain(self.loader)

    def follow(self, loader: DataLoader) -> None:
        """Between passes. A hook may have replaced the loader."""
        if loader is not self.loader:
            self.loader, self._first_pass = loader, self.pass_number
            self._tracks_seen = stock_samplers.once_through(self.samplers)

    def start_pass(self, number: int) -> None:
        self.pass_number = number
        self.delivered = 0
        self.last_indices: Any = ''
        self.seen = array('q')
        # These two follow a change of geometry. Batch number `offset[0]` begins at entry
        # `offset[1]` of an endless stream, or is the first of `redealt`, which ends the pass.
        self.offset = (0, 0)
        self.redealt: list[list[int]] | None = None
        self._states_at_start: list[Any] | None = None
        self._epochs_told: list[Any] = []
        self._already_drawn: Iterator[Any] | None = None
        self._tracks_seen = stock_samplers.once_through(self.samplers)

    def advance(self, indices: Any) -> None:
        self.delivered += 1
        self.last_indices = indices
        if self._tracks_seen:
            self.seen.extend(indices)

    def open(self, feed: Feed, shield: bool) -> Iterator[Fetched]:
        """What remains of the current pass."""
        end = self.batches_in(self.pass_number)
        if end == 0:
            return iter(())
        if isinstance(self.loader.dataset, IterableDataset):
            return itertools.islice(feed.open(shield=shield), self.delivered, end)
        remaining = itertools.islice(self._remaining(), end and end - self.delivered)
        first = next(remaining, _DONE)
        if first is _DONE:
            return iter(())
        pass_number, start = self.pass_number, self.delivered

        def key(number: int) -> str:
            return self.seeds.batch('sample', pass_number, start + number)

        # torch takes its workers' seed from the loader's generator, which the sampler may share.
        # How often depends on `persistent_workers`, so `_draw` takes that number, once a pass.
        generator = self.loader.generator
        if generator is not None:
            self.loader.generator = torch.Generator(generator.device).set_state(
                generator.get_state())
        try:
            return feed.open(itertools.chain([first], remaining),
                             key if self._seed_samples else None, shield)
        finally:
            self.loader.generator = generator

    def _remaining(self) -> Iterator[Any]:
        if self.redealt is not None:
            return iter(self.redealt[self.delivered - self.offset[0]:])
        if self._already_drawn is not None:
            return self._already_drawn
        samplers = self.samplers
        # A sampler that a hook put in place may have missed the call that told it the epoch.
        for sampler, epoch in zip(samplers, self._epochs_told):
            if epoch is not None and getattr(sampler, 'epoch', epoch) != epoch:
                sampler.epoch = epoch
        self._epochs_told = [_epoch_of(sampler) for sampler in samplers]
        if self._states_at_start is None:
            self._states_at_start = self._sampler_states()
        else:
            self._load_sampler_states(self._states_at_start)
        to_skip = self.delivered
        if stock_samplers.endless(samplers) and (to_skip or self.offset[1]):
            to_skip -= self.offset[0]
            # One batch is left to be drawn for real, as a check on the order.
            leap = max(to_skip - 1, 0) if stock_samplers.batches_are_slices(samplers) else 0
            per_batch = (stock_samplers.batch_size(self.loader) or 1) * samplers[-1].world_size
            stock_samplers.seek_endless(samplers, self.offset[1] + leap * per_batch)
            to_skip -= leap
        batches = self._draw(self.pass_number)
        self._skip(batches, to_skip)
        return batches

    def _skip(self, batches: Iterator[Any], count: int) -> None:
        if not count:
            return
        self.seen = array('q')
        indices = None
        for indices in itertools.islice(batches, count):
            indices = [indices] if self.loader.batch_sampler is None else list(indices)
            if self._tracks_seen:
                self.seen.extend(indices)
        if _as_text(self.last_indices) not in ('', _as_text(indices)):
            self._not_exact(
                'the sampler now gives another order than before the stop. Training goes on at '
                'the same batch number, so this pass may repeat or miss samples. Let the order '
                'depend on a seed and the epoch alone, or give the sampler state_dict and '
                'load_state_dict')

    def _draw(self, pass_number: int) -> Iterator[Any]:
        samplers = self.samplers
        if self.loader.generator is not None:
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        if not stock_samplers.may_draw_globally(samplers):
            yield from samplers[0]
            return
        # Workers draw ahead of training by a varying amount, so each draw has its own seeds.
        batches = None
        for number in itertools.count():
            with generators_kept():
                reseed(self.seeds.sampler(pass_number, number))
                batches = batches or iter(samplers[0])
                indices = next(batches, _DONE)
            if indices is _DONE:
                return
            yield indices

    def replay_earlier_passes(self, tell_epoch: bool) -> None:
        """Bring an unknown sampler that saves no state to where those passes would leave it."""
        samplers = self.samplers
        if (isinstance(self.loader.dataset, IterableDataset) or any(map(has_state, samplers))
                or stock_samplers.once_through(samplers) or stock_samplers.endless(samplers)):
            return
        for number in range(self._first_pass, self.pass_number):
            if tell_epoch and not 0 < number == self._first_pass:
                stock_samplers.tell_epoch(self.loader, number)
            for _ in itertools.islice(self._draw(number), self.batches_in(number)):
                pass

    def seek(self, batches: int) -> None:
        """Go to where an iteration-based run stands after this many batches."""
        number, drawn = 0, None
        if stock_samplers.once_through(self.samplers):
            number, batches = divmod(batches, len(self.loader))
        elif not (stock_samplers.endless(self.samplers)
                  or isinstance(self.loader.dataset, IterableDataset)):
            # Only drawing tells whether an unknown sampler ends.
            while True:
                drawn = self._draw(number)
                count = sum(1 for _ in itertools.islice(drawn, batches))
                if count in (0, batches):
                    break
                number, batches = number + 1, batches - count
                stock_samplers.tell_epoch(self.loader, number)
        self.start_pass(number)
        self.delivered = batches
        self._already_drawn = drawn

    def _sampler_states(self) -> list[Any]:
        return [copy.deepcopy(sampler.state_dict()) if has_state(sampler) else None
                for sampler in self.samplers]

    def _load_sampler_states(self, states: list[Any]) -> None:
        for sampler, state in zip(self.samplers, states):
            if state is not None and has_state(sampler):
                sampler.load_state_dict(copy.deepcopy(state))

    def state_dict(self) -> dict[str, Any]:
        return {
            'pass': self.pass_number,
            'delivered': self.delivered,
            'last_indices': _as_text(self.last_indices),
            'seen': np.array(self.seen, dtype=np.int32),
            'origin': self.offset,
            'redealt': self.redealt,
            # A sampler runs ahead of training, so what is kept is its state before the pass.
            'samplers': self._states_at_start or self._sampler_states(),
            'first_pass': self._first_pass,
            'epochs_told': self._epochs_told,
            'sampler_seeds': [getattr(sampler, 'seed', None) for sampler in self.samplers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start_pass(state['pass'])
        self.delivered = state['delivered']
        self.last_indices = state['last_indices']
        self.seen = array('q', state['seen'].tolist())
        self.offset = tuple(state['origin'])
        self.redealt = state['redealt']
        for sampler, seed in zip(self.samplers, state['sampler_seeds']):
            if seed is not None and getattr(sampler, 'seed', seed) != seed:
                sampler.seed = seed
        self._load_sampler_states(state['samplers'])
        self._first_pass = state.get('first_pass', 0)
        if self.delivered:
            self._states_at_start = state['samplers'] or None
            self._epochs_told = state.get('epochs_told', []) if self._first_pass else []


def _epoch_of(sampler: Any) -> int | None:
    epoch = getattr(sampler, 'epoch', None)
    return epoch if type(epoch) is int else None


def _as_text(indices: Any) -> str:
    """Indices come as ints of any library; anything else is not compared."""
    if isinstance(indices, str):
        return indices
    try:
        return ' '.join(str(int(index)) for index in indices)
    except (TypeError, ValueError):
        return ''
