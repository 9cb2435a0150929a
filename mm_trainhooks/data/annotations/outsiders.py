"""Tells which tables have a holder that the search did not meet, which would keep the original.

Reference counts see every holder: a sampler, a closure, a running generator, a view of an array.
"""
from __future__ import annotations

import gc
import sys
from collections import Counter
from types import FunctionType

from ...base.attributes import package_of
from .search import Found


def held_elsewhere(tables: list[Found]) -> list[Found]:
    doubtful = [found for found in tables if not found.problem and _unexplained(found) > 0]
    if not doubtful:
        return []
    ours = _in_our_closures()
    return [found for found in doubtful if _unexplained(found) > ours[id(found.table)]]


def _unexplained(found: Found) -> int:
    unheld = Found('', [])
    places = {(id(holder), key) for holder, key in found.holders}
    return sys.getrefcount(found.table) - sys.getrefcount(unheld.table) - len(places)


def _in_our_closures() -> Counter[int]:
    """Counts, by id, the tables that a resume's snapshot holds only to watch them."""
    cells = {id(cell): cell for each in gc.get_objects()
             if type(each) is FunctionType and package_of(each) == package_of(Found)
             for cell in each.__closure__ or ()}
    return Counter(map(id, gc.get_referents(*cells.values())))
