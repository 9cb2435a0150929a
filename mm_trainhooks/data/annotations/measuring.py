"""Loads a few samples in a throwaway process, to learn what sharing would cost them.

It counts their reads of each table, and the bytes that their batches take in shared memory.
"""
from __future__ import annotations

import contextlib
import functools
import io
import math
import mmap
import pickle
import statistics
import time
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ...base import throwaway, units
from .. import stock_samplers
from .packing import empty_like
from .pickling import encode
from .search import Found, some_records
from .snapshots import Snapshot
from .tables import PackedDict, PackedList

_LEAST_SAMPLES, _MOST_SAMPLES = 4, 32
_SAMPLING_SECONDS = 1
_PATIENCE_SECONDS = 60  # a first sample may compile numba functions
# Sharing may add the larger of these to the CPU time of a sample.
_MOST_SECONDS_ADDED, _MOST_SHARE_ADDED = 0.002, 0.05
_LOOKUP_SECONDS = 3e-6  # of a read, besides unpickling the record and checking it for edits
_BATCHES_IN_TRAINER = 2  # the last step's batch lives until the next one has arrived
_MARGIN = 1.5  # batches differ in size


class _Sample(NamedTuple):
    seconds: float
    reads: list[int]  # of each table
    batch_bytes: int


class _Counting:
    """Stands in for a table as a packed one would, but reads the original."""

    _own: Any
    reads = 0

    def _plain(self) -> Any:
        self.reads += len(self._own)
        return self._own

    def __getitem__(self, key: Any) -> Any:
        value = self._own[key]
        self.reads += len(value) if type(key) is slice else 1
        return value


class CountingList(_Counting, PackedList):
    pass


class CountingDict(_Counting, PackedDict):
    def __contains__(self, key: Any) -> bool:
        self.reads += 1
        return key in self._own

    def get(self, key: Any, default: Any = None) -> Any:
        self.reads += 1
        return self._own.get(key, default)

    def __iter__(self) -> Iterator[Any]:
        for key in self._own:
            self.reads += 1
            yield key


def judge(tables: list[Found], loaders: Sequence[Any],
          batches_ahead: int) -> tuple[int, str | None]:
    """Gives a `problem` to each table that would slow the samples down.

    Returns the bytes that the loaders' batches need, and why a loader was not measured, if any.
    """
    reserve, unmeasured = 0, None
    for loader in loaders if any(found.problem is None for found in tables) else ():
        if isinstance(loader.dataset, IterableDataset):
            unmeasured = "reading a stream could use up training's samples"
            continue
        counted = [found for found in tables
                   if found.problem is None and not isinstance(found.table, np.ndarray)]
        samples, failure = throwaway.collect(
            functools.partial(_load, loader, counted), _PATIENCE_SECONDS)
        if not samples:
            unmeasured = failure or unmeasured
            continue
        # The first sample may build an index, or compile something, which the others then use.
        _spare_the_costliest(counted, samples[1:] or samples)
        if loader.num_workers:
            batches = (loader.num_workers * (loader.prefetch_factor or 2) + _BATCHES_IN_TRAINER
                       + batches_ahead)
            reserve += int(_MARGIN * batches * max(sample.batch_bytes for sample in samples))
    return reserve, unmeasured


def _spare_the_costliest(tables: list[Found], samples: list[_Sample]) -> None:
    allowed = max(_MOST_SECONDS_ADDED,
                  _MOST_SHARE_ADDED * statistics.median(sample.seconds for sample in samples))
    reads = [sum(counts) / len(samples) for counts in zip(*(sample.reads for sample in samples))]
    costs = [count and count * _seconds_a_read(found.table) for found, count in zip(tables, reads)]
    total = 0.0
    for cost, count, found in sorted(zip(costs, reads, tables), key=lambda each: each[0]):
        total += cost
        if total > allowed:
            found.problem = (f'is read {units.number(count)} times for each sample, to which '
                             f'sharing would add about {units.interval(cost)}')


def _seconds_a_read(table: Any) -> float:
    pickles, quickest = list(map(encode, some_records(table))), math.inf
    for _ in range(3):
        began = time.perf_counter()
        for record in map(pickle.loads, pickles):
            snapshot = Snapshot.of(record, ())
            if snapshot is None or not snapshot.is_unchanged():
                encode(record)
        quickest = min(quickest, time.perf_counter() - began)
    return _LOOKUP_SECONDS + quickest / len(pickles)


def _count_reads(found: Found) -> _Counting:
    table = found.table
    replacement = object.__new__(CountingDict if isinstance(table, dict) else CountingList)
    vars(replacement).update(_own=table, _empty=empty_like(table))
    found.replace_with(replacement)
    return replacement


def _load(loader: Any, tables: list[Found]) -> Iterator[_Sample]:
    """Runs only in the throwaway process. It raises if no sample loads."""
    counters, dataset = list(map(_count_reads, tables)), loader.dataset
    if loader.num_workers and loader.worker_init_fn is not None:
        with contextlib.suppress(Exception):  # it may ask for `get_worker_info()`
            loader.worker_init_fn(0)
    # By the golden ratio, so that however few are loaded, they come from all over the dataset.
    indices = dict.fromkeys(int(number * 0.618034 % 1 * len(dataset))
                            for number in range(_MOST_SAMPLES if len(dataset) else 0))
    failure, deadline = None, time.monotonic() + _SAMPLING_SECONDS
    for number, index in enumerate(indices):
        if number >= _LEAST_SAMPLES and time.monotonic() > deadline:
            break
        for counter in counters:
            counter.reads = 0
        try:
            began = time.process_time()
            sample = dataset[index]
            seconds, reads = time.process_time() - began, [each.reads for each in counters]
        except Exception as error:  # a damaged sample is for training to report
            failure = error
        else:
            yield _Sample(seconds, reads, _batch_bytes(loader, sample) if loader.num_workers else 0)
    if failure is not None:
        raise failure


class _TensorSizes(pickle.Pickler):
    total = 0

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.total += value.numel() * value.element_size() + mmap.PAGESIZE
        return 0


def _batch_bytes(loader: Any, sample: Any) -> int:
    """A worker sends its tensors through shared memory, and all else through a pipe."""
    batched, sizes = loader.batch_sampler is not None, _TensorSizes(io.BytesIO())
    with contextlib.suppress(Exception):  # it may need a whole batch
        sample = loader.collate_fn([sample] if batched else sample)
    with contextlib.suppress(Exception):
        sizes.dump(sample)
    return sizes.total * (stock_samplers.batch_size(loader) or 1)
