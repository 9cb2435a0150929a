"""Names parameters, loss terms and samples in few words."""
from __future__ import annotations

import math
import numbers
from collections import Counter
from typing import Any, Collection, Iterable

import torch

from ..base.contents import leaves
from ..base.text import name_some
from ..run.events import Step

# What OpenMMLab's pipelines call a sample, the most telling first.
_IDENTIFIERS = ('lidar_path', 'pts_filename', 'img_path', 'filename', 'token', 'sample_idx')


def _prefixes(name: str) -> list[str]:
    parts = name.split('.')
    return ['.'.join(parts[:length]) for length in range(1, len(parts))]


def by_module(names: Collection[str], among: Iterable[str]) -> str:
    """Each module stands for its parameters, if all that it has in `among` are named."""
    sizes = Counter(prefix for name in {*among, *names} for prefix in _prefixes(name))
    named = Counter(prefix for name in names for prefix in _prefixes(name))
    groups = Counter(
        next((prefix for prefix in _prefixes(name) if named[prefix] == sizes[prefix] > 1), name)
        for name in names)
    return name_some((group if count == 1 else f'{group} (all {count} parameters)'
                      for group, count in groups.items()), most=20)


def main_modules(names: Collection[str]) -> dict[str, str]:
    """Each parameter's child of the model, looking through a child that holds everything."""
    depth = 1
    while len({tuple(name.split('.')[:depth]) for name in names}) == 1 and all(
            name.count('.') > depth for name in names):
        depth += 1
    return {name: '.'.join(name.split('.')[:depth]) for name in names}


def name_ranks(ranks: Collection[int], size: int) -> str:
    if len(ranks) == size > 1:
        return 'all ranks'
    return f'rank{"s" * (len(ranks) > 1)} {name_some(map(str, ranks))}'


def nonfinite_values(values: Any) -> list[str]:
    """Names each nested tensor or number that is not finite, as `loss_bbox[2] = nan`."""
    found = []
    for path, value in leaves(values):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_sparse:
            value = next(iter(value.detach()[~torch.isfinite(value)][:1].tolist()), 0)
        if isinstance(value, numbers.Real) and not math.isfinite(value):
            found.append(f'{path or "loss"} = {value}')
    return found


def name_samples(step: Step) -> str:
    words = []
    if step.indices is not None:
        words.append(f'dataset indices {name_some(map(str, step.indices), most=32)}')
    named = [(path.rpartition('.')[2].partition('[')[0], value)
             for path, value in leaves(step.batch)]
    for key in _IDENTIFIERS:
        values = [value.tolist() if isinstance(value, torch.Tensor) else value
                  for name, value in named if name == key]
        if values:
            words.append(f'{key} {name_some(map(str, values))}')
            break
    return '; '.join(words) or 'unknown'
