"""A three-way merge: what a value started from, what training made of it, and this launch's start.

A change is `('value', digest of the start, node)`, `('moved', dtype, on the device)`, or for a dict
or a list `('keys', in place, keys at the start, [(key, its change or None)])`.
"""
from __future__ import annotations

import copy
from typing import Any

import torch

from ...base.attributes import ATOMS
from ...base.contents import checksum
from .holders import GONE
from .snapshot import Array, AttributeSnapshot, Keyed, keyed
from .values import Decoder, Encoder


def change_of(value: Any, start: Any, encoder: Encoder) -> Any:
    """`start` is a mark. What training has left alone stays out of the file."""
    snapshot = encoder.snapshot
    items, name = keyed(value), snapshot.name_of(value)
    if (items is not None and type(start) is Keyed and start.items
            and start.kind == type(value).__name__ and name in (start.name, None)
            and (isinstance(value, dict) or len(items) == len(start.items))):
        encoder.found.keys += [key for key in items if key not in start.items]
        return 'keys', name is not None, list(start.items), [
            (key, None if snapshot.mark(item) == start.items.get(key, GONE) else
             change_of(item, start.items.get(key, GONE), encoder))
            for key, item in items.items()]
    if type(start) is Array and _is_moved(value, start, snapshot):
        return 'moved', value.dtype, value.device.type != 'cpu'
    return 'value', snapshot.digest(start), encoder.encode(value)


def _is_moved(value: Any, start: Array, snapshot: AttributeSnapshot) -> bool:
    now, first = snapshot.mark(value), snapshot.find(start.name)
    if type(now) is not Array or not (now.device and start.device) or now.shape != start.shape or (
            (now.dtype, now.device) == (start.dtype, start.device)):
        return False
    if now.dtype == start.dtype:
        return now.checksum == start.checksum
    return snapshot.mark(first) == start and checksum(first.to(value.dtype)) == now.checksum


class Merge:
    """Without `heeds_start`, another start is taken for chance, and the saved value is used."""

    def __init__(self, decoder: Decoder, device: torch.device, heeds_start: bool) -> None:
        self._decoder, self._device, self._heeds_start = decoder, device, heeds_start
        self.met_an_edit = False

    def value(self, change: Any, live: Any, start: Any) -> Any:
        tag, *details = change
        if tag == 'moved':
            return live.to(self._device if details[1] else 'cpu', details[0]) if isinstance(
                live, torch.Tensor) else live
        if tag == 'keys' and type(start) is Keyed and keyed(live) is not None and (
                isinstance(live, dict) or len(start.items) == len(details[1])):
            return self._items(live, start, *details)
        if tag == 'value' and (details[0] is None or not self._heeds_start
                               or details[0] == self._decoder.snapshot.digest(start)):
            return self._decoder.decode(details[1])
        self.met_an_edit = True
        return live

    def _items(self, live: Any, start: Keyed, in_place: bool, old_keys: list[Any],
               changes: list[Any]) -> Any:
        # Hooks may have run since the start, and a plain value is its own mark.
        now = {**(keyed(live) or {}), **{key: mark for key, mark in start.items.items()
                                         if type(mark) in ATOMS and mark != 'NaN'}}
        old = set(old_keys)
        items = {key: now.get(key, GONE) if change is None else
                 self.value(change, now.get(key, GONE), start.items.get(key, GONE))
                 for key, change in changes if key in start.items or key not in old}
        items.update({key: now.get(key, GONE) for key in start.items
                      if key not in old and key not in items})
        merged = live if in_place and not self._decoder.rehearse else copy.copy(live)
        merged.clear()
        for key, item in items.items():
            if isinstance(merged, list):
                merged.append(item)
            elif item is not GONE:
                merged[key] = item
        return merged
