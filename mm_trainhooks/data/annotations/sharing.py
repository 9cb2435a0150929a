"""Puts one copy of each table on each node, whichever ranks have it, and frees the originals."""
from __future__ import annotations

import contextlib
import ctypes
import gc
import os
from dataclasses import dataclass, field
from typing import Any, Iterable, Sequence

from ...base import units
from ...base.ranks import Ranks
from .. import shared_memory
from ..cache import write_at
from . import measuring, outsiders, packing, search
from .columns import WORD, Block
from .search import Found


@dataclass
class Outcome:
    """What sharing has done on this rank."""

    shared: list[str] = field(default_factory=list)  # names, the largest first
    left: list[str] = field(default_factory=list)  # names, each with its reason
    excluded: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # entries of `exclude` that name no table
    unmeasured: str | None = None  # why some loader's samples were not measured
    node_bytes: int = 0


def share(datasets: Iterable[Any], ranks: Ranks, exclude: Sequence[str] = (),
          loaders: Sequence[Any] = (), batches_ahead: int = 0) -> Outcome:
    """Every rank must enter. If any lacks shared memory, all raise OSError and change nothing.

    Samples of `loaders` are measured, to spare the tables that they read very often, and to leave
    room for their batches. The trainer holds `batches_ahead` more of those than it usually would.
    """
    outcome = _share_tables(search.find(datasets), ranks, exclude, loaders, batches_ahead)
    gc.collect()  # also empties Python's free lists, whose few objects would pin whole arenas
    with contextlib.suppress(AttributeError):  # glibc alone has it, and needs it
        ctypes.CDLL(None).malloc_trim(0)
    return outcome


def _share_tables(tables: list[Found], ranks: Ranks, exclude: Sequence[str],
                  loaders: Sequence[Any], batches_ahead: int) -> Outcome:
    outcome = Outcome(
        excluded=_once(found.name for found in tables if any(map(found.is_named_by, exclude))),
        unknown=[text for text in exclude if not any(found.is_named_by(text) for found in tables)])
    tables = [found for found in tables if not any(map(found.is_named_by, exclude))]
    gc.collect()  # garbage would count as a holder, of a table or of a record
    for found in outsiders.held_elsewhere(tables):
        found.problem = 'is also held elsewhere, as by a sampler or a hook'
    reserve, outcome.unmeasured = measuring.judge(tables, loaders, batches_ahead)
    descriptor, first = shared_memory.open_on_each_node(ranks)
    try:
        outcome.shared, outcome.node_bytes = _place(tables, reserve, ranks, descriptor, first)
    finally:
        os.close(descriptor)
    outcome.left = _once(f'{found.name} {found.problem}' for found in tables if found.problem)
    return outcome


def _once(names: Iterable[str]) -> list[str]:
    """The training and the validation dataset are often of one class."""
    return list(dict.fromkeys(names))


def _place(tables: list[Found], reserve: int, ranks: Ranks, descriptor: int,
           first: bool) -> tuple[list[str], int]:
    """Returns the names of what it has shared, and the size of the node's copy."""
    free = shared_memory.free_bytes()
    usable = {id(found.table): found for found in tables if found.problem is None}
    families, problems = packing.pack([found.table for found in usable.values()])
    for key, problem in problems.items():
        usable[key].problem = problem
    # Ranks learn who shares their node from the file itself, since host names can mislead.
    _write_together(ranks, descriptor, [(ranks.rank.to_bytes(WORD, 'little'), 0)] if first else [])
    node = int.from_bytes(os.pread(descriptor, WORD, 0), 'little')
    offers = ranks.all_gather((node, free, reserve, [
        {parcel.digest: parcel.content.nbytes for parcel in family} for family in families]))
    here = {rank: offer for rank, offer in enumerate(offers) if offer[0] == node}
    free, reserve = offers[node][1], sum(offer[2] for offer in here.values())
    starts, writers, end = _lay_out({rank: offer[3] for rank, offer in here.items()},
                                    min(free // 2, free - reserve))
    parcels = [parcel for family in families for parcel in family]
    _write_together(ranks, descriptor, {parcel.digest: (parcel.content, starts[parcel.digest])
                                        for parcel in parcels
                                        if writers.get(parcel.digest) == ranks.rank}.values())

    block = Block(os.dup(descriptor))
    no_room = (f'does not fit in half of the free shared memory, {units.size(free // 2)}'
               if reserve <= free // 2 else
               f'does not fit in the free shared memory, {units.size(free)}, beside the '
               f"{units.size(reserve)} that is kept for the workers' batches")
    for family in families:
        fits = all(parcel.digest in starts for parcel in family)
        for parcel in family:
            if fits:
                usable[id(parcel.table)].replace_with(parcel.replacement(block, starts))
            else:
                usable[id(parcel.table)].problem = no_room
    by_size = (usable[id(parcel.table)]
               for parcel in sorted(parcels, key=lambda parcel: -parcel.content.nbytes))
    return _once(found.name for found in by_size if found.problem is None), end


def _lay_out(offers: dict[int, list[dict[bytes, int]]],
             budget: int) -> tuple[dict[bytes, int], dict[bytes, int], int]:
    """Takes each rank's families, as sizes by digest. Returns starts, writers, and the end."""
    starts: dict[bytes, int] = {}
    writers, end = {}, WORD
    for rank, families in offers.items():
        for family in families:
            new = {digest: size + -size % WORD for digest, size in family.items()
                   if digest not in starts}
            for digest, size in new.items() if end + sum(new.values()) <= budget else ():
                starts[digest], writers[digest] = end, rank
                end += size
    return starts, writers, end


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
