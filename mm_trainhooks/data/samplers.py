"""Samplers that can begin a pass in the middle. They need neither stack, nor any hook."""
from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Sized

import numpy as np
import torch.distributed as dist
from torch.utils.data import BatchSampler, Sampler

from ..base import arguments
from ..base.patching import callers
from ..base.ranks import rank_and_size
from .stock_samplers import permutations


class _Skipping:
    _batches_to_skip = 0

    def skip_iter_at_epoch_x(self, inner_iter: int) -> None:
        """Leave out the first `inner_iter` batches of the next pass. `len()` is unchanged."""
        self._batches_to_skip = arguments.whole_number('inner_iter', inner_iter, least=0)

    def _take_skip(self) -> int:
        batches, self._batches_to_skip = self._batches_to_skip, 0
        return batches


class _SeededSampler(_Skipping, Sampler):
    def __init__(self, dataset: Sized, shuffle: bool, seed: int | None,
                 batch_size: int | None) -> None:
        self.size = len(dataset)
        if not self.size:
            raise ValueError(f'dataset={type(dataset).__name__} is empty; check its paths')
        self.dataset = dataset
        self.shuffle = arguments.flag('shuffle', shuffle)
        self.rank, self.world_size = rank_and_size()
        self.seed = _common_seed() if seed is None else arguments.whole_number('seed', seed, 0)
        self.batch_size = (None if batch_size is None
                           else arguments.whole_number('batch_size', batch_size))

    def _samples_to_skip(self) -> int:
        batches = self._take_skip()
        if not batches or self.batch_size:
            return batches * (self.batch_size or 0)
        # Nobody tells a sampler the batch size, but the batch sampler that has it is our caller.
        for frame in itertools.islice(callers(), 3):
            asker = frame.f_locals.get('self')
            if getattr(asker, 'sampler', None) is self and getattr(asker, 'batch_size', None):
                return batches * asker.batch_size  # type: ignore[union-attr]
        return batches


def _common_seed() -> int:
    seed = [int(np.random.randint(2**31))]
    if rank_and_size()[1] > 1:
        dist.broadcast_object_list(seed, src=0)
    return seed[0]


class SkipIterationSampler(_SeededSampler):
    """The order of MMEngine's `DefaultSampler`."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int | None = None,
                 round_up: bool = True, batch_size: int | None = None) -> None:
        super().__init__(dataset, shuffle, seed, batch_size)
        self.round_up = arguments.flag('round_up', round_up)
        self.epoch = 0
        self.total_size = self.size + (-self.size % self.world_size if round_up else 0)
        self.num_samples = len(range(self.rank, self.total_size, self.world_size))

    def __iter__(self) -> Iterator[int]:
        # A generator: torch makes one iterator that it never uses, which must not take the skip.
        order = permutations(self.size, self.seed + self.epoch, self.shuffle)
        padded = itertools.cycle(itertools.islice(order, self.size))
        first = self.rank + self._samples_to_skip() * self.world_size
        yield from itertools.islice(padded, first, self.total_size, self.world_size)

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class InfiniteSkipIterationSampler(_SeededSampler):
    """The order of MMEngine's `InfiniteSampler`. A skip counts from the start of the stream."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int | None = None,
                 batch_size: int | None = None) -> None:
        super().__init__(dataset, shuffle, seed, batch_size)
        self.indices = self._after(0)

    def _after(self, samples: int) -> Iterator[int]:
        stream = permutations(self.size, self.seed, self.shuffle, samples * self.world_size)
        yield from itertools.islice(stream, self.rank, None, self.world_size)

    def __iter__(self) -> Iterator[int]:
        samples = self._samples_to_skip()
        if samples:
            self.indices = self._after(samples)
        # Not `yield from`, which would close the shared stream along with a dropped iterator.
        while True:
            yield next(self.indices)

    def __len__(self) -> int:
        return self.size

    def set_epoch(self, epoch: int) -> None:
        """There are no epochs in an endless stream."""


class SkipIterationBatchSampler(_Skipping, BatchSampler):
    """torch's `BatchSampler`, over any sampler."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool = False) -> None:
        super().__init__(sampler, arguments.whole_number('batch_size', batch_size),
                         arguments.flag('drop_last', drop_last))

    def __iter__(self) -> Iterator[list[int]]:
        yield from itertools.islice(super().__iter__(), self._take_skip(), None)


PUBLIC = (SkipIterationSampler, InfiniteSkipIterationSampler, SkipIterationBatchSampler)
