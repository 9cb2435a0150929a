"""Finds the transform whose result depends on more than its input and the global generators."""
from __future__ import annotations

import json
import os
import random
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch

from ..data.datasets import nested_datasets
from .contents import digest


class _Traced:
    """Passes for its transform, because hooks look for transforms by class and edit them."""

    def __init__(self, transform: Callable[..., Any], label: str, folder: Path) -> None:
        vars(self)['_traced'] = transform, label, folder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._traced[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._traced[0], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._traced[0], name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), self._traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        transform, label, folder = self._traced
        given = digest([args, kwargs, hash(random.getstate()[1]), np.random.get_state(),
                        torch.get_rng_state()])
        result = transform(*args, **kwargs)
        with open(folder / f'transforms_{os.getpid()}.jsonl', 'a') as trace:
            trace.write(json.dumps([label, given, digest(result)]) + '\n')
        return result


class _TracedWrapper(_Traced):
    """mmcv finds the transforms inside another by iterating over it."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self._traced[0])


def _trace(pipeline: Any, path: str, folder: Path) -> None:
    if not isinstance(pipeline, list):
        inner = getattr(pipeline, 'transforms', None)
        if inner is not None:
            _trace(inner, path, folder)
        return
    for index, transform in enumerate(pipeline):
        place = f'{path}[{index}]'
        _trace(transform, place, folder)
        if callable(transform) and not issubclass(type(transform), _Traced):
            name = getattr(transform, '__name__', type(transform).__name__)
            kind = _TracedWrapper if hasattr(type(transform), '__iter__') else _Traced
            pipeline[index] = kind(transform, f'{name} ({place})', folder)


def trace_transforms(dataset: Any, folder: Path) -> None:
    """For good, in this process and in workers started later. May be called again."""
    for part in nested_datasets(dataset):
        _trace(getattr(part, '__dict__', {}).get('pipeline'), 'pipeline', folder)


def _calls(folder: Path) -> Iterator[list[str]]:
    for path in sorted(folder.glob('transforms_*.jsonl')):
        yield from map(json.loads, path.read_text().split('\n')[:-1])  # workers get killed


def unrepeatable_transforms(one: Path, other: Path) -> list[str]:
    """Those that made two results of one input and one generator state, in two traced runs."""
    results = {(label, given): result for label, given, result in _calls(one)}
    labels = list(dict.fromkeys(label for label, given, result in _calls(other)
                                if results.get((label, given), result) != result))

    def wraps(outer: str, inner: str) -> bool:
        return outer.rpartition(' ')[2][:-1] + '[' in inner

    return [label for label in labels if not any(wraps(label, inner) for inner in labels)]
