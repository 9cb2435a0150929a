"""Finds the random generators that a dataset and its transforms keep for themselves."""
from __future__ import annotations

import sys
from collections import deque
from typing import Any, Iterable

from torch.utils.data import get_worker_info

from ..base import attributes, generators

_DEEPEST = 24
_MOST_ITEMS = 500  # a longer list or dict holds annotations
_found: dict[int, tuple[Any, list[tuple[str, Any]]]] = {}  # by the id of a dataset, which it keeps


def _find(dataset: Any) -> list[tuple[str, Any]]:
    """Each with the shortest path to it, which is the same in every process."""
    found, seen, queue = [], {id(dataset)}, deque([('', dataset, 0)])
    while queue:
        path, value, depth = queue.popleft()
        kind: Any = type(value)
        parts: Iterable[tuple[Any, Any]] = ()
        if issubclass(kind, generators.KINDS):
            found += [(path, value)] * generators.is_private(value)
        elif issubclass(kind, (dict, list, tuple)):
            if len(value) <= _MOST_ITEMS:
                parts = value.items() if issubclass(kind, dict) else enumerate(value)
        elif '_watched' in getattr(value, '__dict__', ()):  # which must change no path
            queue.appendleft((path, value._watched[0], depth))
        elif not attributes.is_machinery(kind):
            parts = attributes.fields_of(value).items()
        for name, part in parts if depth < _DEEPEST else ():
            if type(part) not in attributes.ATOMS and id(part) not in seen:
                seen.add(id(part))
                queue.append((f'{path}.{name if type(name) in (str, int) else ""}', part,
                              depth + 1))
    return found


def load_in_this_process(datasets: Iterable[Any]) -> None:
    """Notes the datasets whose samples the trainer itself loads. Workers know theirs."""
    _found.clear()
    _found.update({id(dataset): (dataset, _find(dataset)) for dataset in datasets})


def also_load_in_this_process(dataset: Any) -> None:
    """Adds a dataset of which workers load most samples, and the trainer a few."""
    _found[id(dataset)] = dataset, _find(dataset)


def current() -> list[tuple[str, Any]]:
    worker = get_worker_info()
    if worker is None:
        owned = [each for _, found in _found.values() for each in found]
    else:
        if id(worker.dataset) not in _found:
            _found[id(worker.dataset)] = worker.dataset, _find(worker.dataset)
        owned = _found[id(worker.dataset)][1]
    imgaug = sys.modules.get('imgaug.random')
    return owned if imgaug is None else [*owned, ('imgaug', imgaug.get_global_rng().generator)]
