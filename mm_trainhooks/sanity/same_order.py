"""Finds a sampler that should shuffle, and gives the same order in every epoch."""
from __future__ import annotations

from typing import Any

from ..base.patching import class_names
from ..data import stock_samplers
from ..run.events import Step
from .check import Check, Messages

_SAMPLES = 16  # compared at the start of two epochs


def _should_shuffle(sampler: Any) -> bool:
    """mmdet's DistributedGroupSampler always does, and has no such setting."""
    return hasattr(sampler, 'set_epoch') and getattr(
        sampler, 'shuffle', 'DistributedGroupSampler' in class_names(sampler))


class SameOrder(Check):
    name = 'same_order'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._sampler = next((each for each in stock_samplers.chain(self.run.loader)
                              if _should_shuffle(each)), None)
        self._starts: list[list[Any]] = []

    @property
    def is_sure(self) -> bool:
        return self._sampler is None or not self.run.by_epoch or (
            len(self._starts) == 2 and len(self._starts[1]) >= _SAMPLES)

    def on_step_begin(self, step: Step) -> None:
        if self.is_sure or step.indices is None:
            return
        if not step.position.inner_iter:
            self._starts = [*self._starts[-1:], []]
        if self._starts and len(self._starts[-1]) < _SAMPLES:
            self._starts[-1] += map(repr, step.indices)
            self.has_news = self.is_sure

    def judge(self, reports: list[Any]) -> Messages:
        starts = self._starts
        if len(starts) < 2 or starts[0] != starts[1] or len(set(starts[0])) < _SAMPLES // 2:
            return {}
        name = type(self._sampler).__name__
        return {'order': (
            f'{name} should shuffle, but two epochs began with the same samples in the same '
            'order. So the model sees the same batches in every epoch. Add DistSamplerSeedHook, '
            f'which calls set_epoch, and check that {name} uses the epoch in its seed.')}
