"""Finds ranks, or workers of an IterableDataset, that deliver the same samples."""
from __future__ import annotations

import itertools
import re
import zlib
from collections import defaultdict
from typing import Any, Dict, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..base.contents import checksum, leaves
from ..data import stock_samplers
from ..gradients.naming import name_ranks
from ..run.events import Step
from .check import FEW_STEPS, MANY_STEPS, Check, Messages, sample_of

_BATCHES = 4  # compared of each worker
_MOST_LEAVES, _MOST_VALUES = 5000, 256
_NAMES_A_SAMPLE = re.compile(r'(_path|filename|token)$')
_INDICES = 'indices of the sampler'

Fields = Dict[str, int]  # a digest for each field of a batch


def _fields(step: Step) -> Fields:
    values: dict[str, list[Any]] = defaultdict(list)
    for path, leaf in itertools.islice(leaves(step.batch), _MOST_LEAVES):
        if isinstance(leaf, torch.Tensor):
            if leaf.device.type != 'cpu' or leaf.is_sparse:  # reading it would wait
                continue
            leaf = (leaf.reshape(-1).tolist() if leaf.numel() <= _MOST_VALUES
                    else [checksum(sample_of(leaf, _MOST_VALUES))])
        elif isinstance(leaf, np.ndarray):
            leaf = leaf.flat[::leaf.size // _MOST_VALUES + 1].tolist()
        values[re.sub(r'\[\d+\]', '', path)] += leaf if isinstance(leaf, list) else [leaf]
    if step.indices is not None:
        values[_INDICES] = list(step.indices)
    return {path: zlib.crc32(ascii(each).encode()) for path, each in values.items()}


def _are_the_same(ones: Sequence[Fields], others: Sequence[Fields]) -> bool:
    """Equal indices are no proof, because each rank may have its own part of the dataset."""
    pairs = {path: tuple(zip(*((one.get(path), other.get(path))
                               for one, other in zip(ones, others)))) for path in ones[0]}
    varying = {path: pair for path, pair in pairs.items() if len(set(pair[0])) > 1}
    same = {path for path, (one, other) in varying.items() if one == other}
    names = set(filter(_NAMES_A_SAMPLE.search, varying))
    if names:
        return names <= same
    if _INDICES in varying and _INDICES not in same:
        return False
    # Augmentation changes some fields. Two that agree, such as index and label, are evidence.
    return len({varying[path] for path in same}) > 1 or bool(
        same - {_INDICES} and len(same) == len(varying))


class SameSamples(Check):
    name = 'same_samples'
    on_all_ranks = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        loader = self.run.loader
        self._workers = loader.num_workers if isinstance(loader.dataset, IterableDataset) else 0
        # mmpretrain's RepeatAugSampler gives a sample to several ranks on purpose.
        self._compares_ranks = self.run.ranks.size > 1 and not any(
            getattr(sampler, 'num_repeats', 1) > 1 for sampler in stock_samplers.chain(loader))
        self.patience = min(MANY_STEPS, max(
            FEW_STEPS * self._compares_ranks, (_BATCHES + 1) * self._workers * (self._workers > 1)))
        self._batches: list[Fields] = []

    def on_step_begin(self, step: Step) -> None:
        if len(self._batches) < self.patience:
            self._batches.append(_fields(step))

    def report(self) -> Any:
        return self._batches[:FEW_STEPS] if self._compares_ranks else []

    def judge(self, reports: list[Any]) -> Messages:
        found = {}
        ranks = [rank for rank, its in enumerate(reports)
                 if rank and len(its) > _BATCHES and _are_the_same(reports[0], its)]
        if ranks:
            found['ranks'] = (
                f'Rank 0 and {name_ranks(ranks, len(reports))} get the same samples. More GPUs '
                'then only repeat the same work. Use a distributed sampler, such as '
                'DefaultSampler or DistributedSampler, or split an IterableDataset by rank.')
        # Workers take turns. After a resume, any of them may be the first.
        turns = [self._batches[first::self._workers] for first in range(self._workers + 1)
                 ] if self._workers > 1 else []
        if any(len(other) >= _BATCHES and _are_the_same(one, other)
               for one, other in zip(turns, turns[1:])):
            found['workers'] = (
                f'The {self._workers} workers of {type(self.run.loader.dataset).__name__} yield '
                f'the same samples, so each batch is trained {self._workers} times in a row. Split '
                'the samples in __iter__, by torch.utils.data.get_worker_info().')
        return found
