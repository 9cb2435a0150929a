"""Finds parameters that should be equal on all ranks, and are not."""
from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from ..gradients.naming import by_module, name_ranks
from .check import MANY_STEPS, Check, Messages, optimized, parameters_of, sample_of

_VALUES = 32  # compared of each parameter
_ROUNDING = 1e-4  # of its largest value. GPUs of two types round an update differently.


class RankWeights(Check):
    """Buffers may differ, as BatchNorm's do. So may parameters that no optimizer updates."""

    name = 'rank_weights'
    on_all_ranks = True
    patience = MANY_STEPS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._per_rank: set[str] = set()  # outside DDP and different from the start, as shards
        self._trained: set[str] = set()
        self._outside_ddp: set[str] = set()
        self._parted: dict[str, None] = {}

    def report(self) -> Any:
        """Waits once for each device."""
        if self.run.ranks.size == 1:
            return None
        ignored = {id(parameter): name in getattr(wrapper, 'parameters_to_ignore', ())
                   for wrapper in self.run.wrapped_model.modules()
                   if isinstance(wrapper, DistributedDataParallel)
                   for name, parameter in wrapper.module.named_parameters()}
        stepped = {key for key in optimized(self.run) if not ignored.get(key)}
        parameters = {name: each for name, (_, each) in parameters_of(self.run.model).items()
                      if each.is_floating_point()}
        names: list[str] = []
        rows = [np.zeros((0, _VALUES), 'float32')]
        for device in dict.fromkeys(each.device for each in parameters.values()):
            samples = {name: sample_of(each, _VALUES).float() for name, each in parameters.items()
                       if each.device == device}
            names += samples
            rows.append(torch.nn.utils.rnn.pad_sequence(list(samples.values()), batch_first=True)
                        .cpu().numpy())
            rows[-1] = np.pad(rows[-1], ((0, 0), (0, _VALUES - rows[-1].shape[1])))
        self._trained = {name for name, each in parameters.items()
                         if id(each) in stepped and each.requires_grad}
        self._outside_ddp = {name for name, each in parameters.items() if id(each) not in ignored}
        return names, np.concatenate(rows)

    def judge(self, reports: list[Any]) -> Messages:
        names, own = reports[0]
        ranks = []
        for rank, (its_names, its) in enumerate(reports):
            if its_names != names:
                continue
            with np.errstate(all='ignore'):
                differs = np.abs(its - own).max(1) > _ROUNDING * np.abs(own).max(1)
            different = [names[row] for row in np.flatnonzero(differs)]
            if not self.launch.steps:
                self._per_rank.update(self._outside_ddp.intersection(different))
            parted = [name for name in different
                      if name in self._trained and name not in self._per_rank]
            self._parted.update(dict.fromkeys(parted))
            ranks += [rank] * bool(parted)
        if ranks:
            self.found['parted'] = (
                f'These parameters differ between rank 0 and {name_ranks(ranks, len(reports))}: '
                f'{by_module(self._parted, names)}. So each rank trains its own copy, and only '
                'that of rank 0 is saved. Create and initialise all layers before DDP is built, '
                'with requires_grad=True if they are unfrozen later. In each step, call the DDP '
                'wrapper and not model.module.')
        return self.found
