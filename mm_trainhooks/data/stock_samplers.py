"""The short cuts that known samplers allow.

Any other sampler is treated as if it could remember anything and draw from any generator.
"""
from __future__ import annotations

import itertools
from typing import Any, Iterator

import torch
from torch.utils.data import DataLoader

from ..base import known_classes as known
from ..base.torch_internals import index_sampler


def chain(loader: DataLoader) -> list[Any]:
    """The batch sampler, then the sampler inside it, and so on."""
    samplers = [index_sampler(loader)]
    while True:
        inner = getattr(samplers[-1], 'sampler', None)
        # Some batch samplers name themselves there, to satisfy DistSamplerSeedHook.
        if not hasattr(inner, '__iter__') or any(inner is outer for outer in samplers):
            return samplers
        samplers.append(inner)


def batch_size(loader: DataLoader) -> int | None:
    return getattr(loader.batch_sampler, 'batch_size', None)


def _stock_name(sampler: Any) -> str:
    """Empty for anything else, a subclass too."""
    kind = type(sampler)
    customised = getattr(sampler, 'generator', None) or getattr(sampler, 'replacement', False)
    stock = kind.__module__.partition('.')[0] in known.SAMPLER_PACKAGES and not customised
    return kind.__name__ if stock else ''


def _ends_in(samplers: list[Any], names: set[str]) -> bool:
    return (all(_stock_name(outer) in known.BATCHERS for outer in samplers[:-1])
            and _stock_name(samplers[-1]) in names)


def once_through(samplers: list[Any]) -> bool:
    """A pass visits each sample once, and doesn't depend on the passes before it."""
    return _ends_in(samplers, known.ONCE_THROUGH)


def endless(samplers: list[Any]) -> bool:
    """The ranks share out one stream of permutations, which follows from a seed."""
    return _ends_in(samplers, known.ENDLESS)


def may_draw_globally(samplers: list[Any]) -> bool:
    return not _ends_in(samplers, (known.ONCE_THROUGH - known.GLOBALLY_DRAWN) | known.ENDLESS)


def batches_are_slices(samplers: list[Any]) -> bool:
    return all(_stock_name(sampler) in known.PLAIN_BATCHERS | known.ENDLESS_SLICES
               for sampler in samplers)


def tell_epoch(loader: DataLoader, epoch: int) -> None:
    """Tells, as the stacks do, the loader's sampler, or else the one inside its batch sampler."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, 'sampler', None)):
        if sampler is not None and hasattr(sampler, 'set_epoch'):
            sampler.set_epoch(epoch)
            return


def permutations(size: int, seed: int, shuffle: bool, start: int = 0) -> Iterator[int]:
    """The stream behind the stock infinite samplers, from its entry number `start`."""
    generator = torch.Generator()
    generator.manual_seed(seed)
    order = torch.arange(size)
    skipped, offset = divmod(start, size)
    for _ in range(skipped if shuffle else 0):
        torch.randperm(size, generator=generator, out=order)
    while True:
        if shuffle:
            torch.randperm(size, generator=generator, out=order)
        yield from order[offset:].tolist()
        offset = 0


def seek_endless(samplers: list[Any], start: int) -> None:
    """Restart an `endless` chain after `start` samples, counted over all ranks."""
    inner = samplers[-1]
    stream = permutations(inner.size, int(inner.seed), inner.shuffle, start)
    inner.indices = itertools.islice(stream, inner.rank, None, inner.world_size)
    empty_buckets(samplers)


def empty_buckets(samplers: list[Any]) -> None:
    """mmdet's grouping batch samplers keep half-filled batches when an iterator is dropped."""
    for sampler in samplers:
        for bucket in (*getattr(sampler, '_aspect_ratio_buckets', ()),
                       *getattr(sampler, 'buffer_per_group', {}).values()):
            bucket.clear()
