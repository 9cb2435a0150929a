"""Carrying on when the number of ranks, the batch size or the dataset has changed."""
from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from ..data import stock_samplers
from ..data.cursor import Cursor
from ..data.seeding import derive

_WORDS = {'world_size': 'number of ranks', 'batch_size': 'batch size',
          'dataset_length': 'dataset length', 'pass_length': 'batches per epoch'}


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class Geometry(NamedTuple):
    """What decides which samples batch number n holds. None stands for unknown."""

    world_size: int | None = None
    batch_size: int | None = None
    dataset_length: int | None = None
    pass_length: int | None = None

    @classmethod
    def of(cls, loader: DataLoader, world_size: int) -> Geometry:
        return cls(world_size, stock_samplers.batch_size(loader), _length(loader.dataset),
                   _length(loader))

    def changes_since(self, old: Geometry) -> str:
        return ', '.join(f'{_WORDS[name]} {before} -> {now}'
                         for name, before, now in zip(self._fields, old, self)
                         if None not in (before, now) and before != now)


def carry_over(cursor: Cursor, old: Geometry, new: Geometry, states: list[dict[str, Any]]) -> bool:
    """Move a loaded cursor to `new`, given the cursor states of all ranks under `old`.

    False if it is unknown which samples the pass has left, so that some may repeat.
    """
    cursor.last_indices = ''
    samplers = cursor.samplers
    if not cursor.delivered:
        return True
    if stock_samplers.endless(samplers) and old.batch_size and old.world_size:
        first, start = cursor.offset
        taken = (cursor.delivered - first) * old.batch_size * old.world_size
        cursor.offset = (cursor.delivered, start + taken)
        return True
    if (states and old.dataset_length == new.dataset_length and new.batch_size
            and stock_samplers.once_through(samplers)):
        _redeal(cursor, new, _unseen(states, len(cursor.loader.dataset)))  # type: ignore[arg-type]
        return True
    delivered = int(cursor.delivered * _stretch(old, new))
    cursor.start_pass(cursor.pass_number)
    cursor.delivered = delivered
    return False


def _stretch(old: Geometry, new: Geometry) -> float:
    """How many batches now make up the share of a pass that one did before."""
    # An endless sampler may give the dataset's length as its own, whatever the batch size.
    if old.pass_length and new.pass_length and old.pass_length != old.dataset_length:
        return new.pass_length / old.pass_length
    sizes = [(before or 1) / (now or 1) if before and now else 1
             for before, now in zip(old[:3], new[:3])]
    return sizes[0] * sizes[1] / sizes[2]


def _unseen(states: list[dict[str, Any]], length: int) -> np.ndarray:
    unseen = np.full(length, states[0]['redealt'] is None)
    for state in states:
        for batch in state['redealt'] or ():
            unseen[batch] = True
    for state in states:
        unseen[state['seen']] = False
    return np.flatnonzero(unseen)


def _redeal(cursor: Cursor, new: Geometry, unseen: np.ndarray) -> None:
    assert new.world_size and new.batch_size and new.pass_length
    inner = cursor.samplers[-1]
    if getattr(inner, 'shuffle', type(inner).__name__ != 'SequentialSampler'):
        key = cursor.seeds.sampler(cursor.pass_number, -1)
        np.random.RandomState(derive(key)[1]).shuffle(unseen)
    count = -(-len(unseen) // (new.world_size * new.batch_size))
    count = min(count, new.pass_length)
    # Full batches, wrapping round as stock samplers do: every rank needs as many, and MMCV's
    # collate function insists on their size.
    dealt = np.resize(unseen, (count, new.batch_size, new.world_size))[..., cursor.seeds.rank]
    cursor.redealt = dealt.tolist()
    cursor.delivered = new.pass_length - count
    cursor.offset = (cursor.delivered, 0)
    del cursor.seen[:]
