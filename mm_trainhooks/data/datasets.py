"""State that stock datasets and transforms hide, and that would defeat an exact resume."""
from __future__ import annotations

import random
from typing import Any

import numpy as np

from ..base import known_classes as known
from ..base.patching import Patches
from .pipelines import nested_datasets, transforms


class _ObjectDraw:
    """Draws distinct objects in time proportional to their number, and remembers nothing."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects

    def sample(self, count: int) -> list[Any]:
        return random.sample(self.objects, min(int(count), len(self.objects)))


def forget_object_cursors(dataset: Any, patches: Patches) -> None:
    """mmdet3d's ObjectSample walks through its database with one cursor in each worker."""
    for transform in transforms(dataset):
        database = getattr(transform, known.OBJECT_DATABASE, None)
        cursors = getattr(database, 'sampler_dict', {})
        if cursors and all(hasattr(cursor, '_sampled_list') for cursor in cursors.values()):
            patches.set(database, 'sampler_dict', {
                name: _ObjectDraw(cursor._sampled_list) for name, cursor in cursors.items()})


def caching_transforms(dataset: Any) -> list[str]:
    """Names the transforms that mix in earlier samples, such as mmdet's CachedMosaic."""
    return sorted({type(transform).__name__ for transform in transforms(dataset)
                   if hasattr(transform, known.EARLIER_SAMPLES)
                   and getattr(transform, known.USES_EARLIER_SAMPLES, True)})


class DrawnIndices:
    """The indices that CBGSDataset draws when it is built, under a seed that may not recur."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._holders = [part for part in nested_datasets(dataset)
                         if isinstance(getattr(part, '__dict__', {}).get(known.DRAWN_WHEN_BUILT),
                                       list)]
        self._drawn = [np.asarray(getattr(holder, known.DRAWN_WHEN_BUILT))
                       for holder in self._holders]

    def state_dict(self) -> list[np.ndarray]:
        return self._drawn

    def load_state_dict(self, drawn: list[np.ndarray]) -> None:
        if list(map(len, drawn)) == list(map(len, self._drawn)):
            self._drawn = drawn
            for holder, indices in zip(self._holders, drawn):
                setattr(holder, known.DRAWN_WHEN_BUILT, indices.tolist())
