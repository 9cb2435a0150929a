"""Puts one copy of each table on each node, whichever ranks have it, and frees the originals."""
from __future__ import annotations

import contextlib
import ctypes
import gc
import os
from dataclasses import dataclass, field
from typing import Any, Iterable

import numpy as np

from ...base import units
from ...base.ranks import Ranks
from .. import shared_memory
from ..cache import write_at
from . import outsiders, search
from .packing import Parcel, UnpackableError
from .search import Found
from .tables import WORD, Block


@dataclass
class Outcome:
    """Of this rank."""

    shared: list[str] = field(default_factory=list)  # names, the largest first
    left: list[str] = field(default_factory=list)  # names, each with its reason
    node_bytes: int = 0


def share(datasets: Iterable[Any], ranks: Ranks) -> Outcome:
    """Every rank must enter. If any lacks shared memory, all raise OSError and change nothing."""
    descriptor, first = shared_memory.open_on_each_node(ranks)
    try:
        outcome = _share(search.find(datasets), ranks, descriptor, first)
    finally:
        os.close(descriptor)
    gc.collect()  # also empties Python's free lists, whose few objects would pin whole arenas
    with contextlib.suppress(AttributeError):  # glibc alone has it, and needs it
        ctypes.CDLL(None).malloc_trim(0)
    return outcome


def _share(tables: list[Found], ranks: Ranks, descriptor: int, first: bool) -> Outcome:
    for found in outsiders.held_elsewhere(tables):
        found.problem = 'is also held elsewhere, as by a sampler or a hook'
    budget = shared_memory.free_bytes() // 2
    parcels = _pack(tables)
    # Ranks learn who shares their node from the file itself, since host names can mislead.
    _write_together(ranks, descriptor, [(ranks.rank.to_bytes(WORD, 'little'), 0)] if first else [])
    node = int.from_bytes(os.pread(descriptor, WORD, 0), 'little')
    offers = ranks.all_gather(
        (node, budget, [(parcel.digest, parcel.content.nbytes) for _, parcel in parcels]))
    budget = offers[node][1]
    starts, writers, end = {}, {}, WORD
    for rank, (its_node, _, contents) in enumerate(offers):
        for digest, size in contents if its_node == node else ():
            if digest not in starts and end + size <= budget:
                starts[digest], writers[digest] = end, rank
                end += size + -size % WORD
    _write_together(ranks, descriptor, {parcel.digest: (parcel.content, starts[parcel.digest])
                                        for _, parcel in parcels
                                        if writers.get(parcel.digest) == ranks.rank}.values())

    outcome, block = Outcome(node_bytes=end), Block(os.dup(descriptor))
    for found, parcel in sorted(parcels, key=lambda pair: -pair[1].content.nbytes):
        if parcel.is_in(starts):
            stand_in = parcel.stand_in(block, starts)
            for holder, key in found.holders:
                # Not the holder's own method, which in a config would convert the value.
                (dict if isinstance(holder, dict) else list).__setitem__(holder, key, stand_in)
            outcome.shared.append(found.name)
        else:
            found.problem = f'does not fit in half of the free shared memory, {units.size(budget)}'
    # The training and the validation dataset are often of one class.
    outcome.shared = list(dict.fromkeys(outcome.shared))
    outcome.left = list(dict.fromkeys(f'{found.name} {found.problem}' for found in tables
                                      if found.problem))
    return outcome


def _pack(tables: list[Found]) -> list[tuple[Found, Parcel]]:
    parcels: list[tuple[Found, Parcel]] = []
    # Lists first, since a dict may be an index of one.
    for found in sorted(tables, key=lambda found: not isinstance(found.table, (list, np.ndarray))):
        if found.problem is None:
            try:
                parcels.append((found, Parcel(found.table, [parcel for _, parcel in parcels])))
            except UnpackableError as error:
                found.problem = str(error)
    return parcels


def _write_together(ranks: Ranks, descriptor: int, writes: Iterable[tuple[Any, int]]) -> None:
    """Every rank enters, and returns when all have written. If one could not, all raise."""
    problem = None
    try:
        for content, offset in writes:
            write_at(descriptor, content, offset)
    except OSError as error:
        problem = error
    for reported in ranks.all_gather(problem):
        if reported is not None:
            raise reported
