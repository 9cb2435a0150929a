"""What the failed batches of a run suggest. An error's wording is a hint here, and decides nothing.
"""
from __future__ import annotations

import math
import re
from collections import Counter
from statistics import median
from typing import Any, Sequence

from ..base.contents import leaves
from ..base.text import name_some
from ..data.stock_samplers import batch_size
from ..run.protocol import Run
from .ledger import Incident

_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|ALLOC_FAILED|n't allocate mem")
_BATCHES_MEASURED = 8
_LARGE = 1.25  # times the usual size
_FIELDS_NAMED = 4


def is_short(run: Run, samples: Sequence[Any]) -> bool:
    return 0 < len(samples) < (batch_size(run.loader) or 0)


def on_short_batch(run: Run, samples: Sequence[Any]) -> str:
    if not is_short(run, samples):
        return ''
    return (f'This batch has only {len(samples)} of {batch_size(run.loader)} samples, as the last '
            'one of an epoch may, and a layer such as BatchNorm can refuse that. To leave such '
            'batches out, set drop_last=True on the training loader, or on its batch_sampler if '
            'it has one.')


def on_steps(run: Run, earlier: Sequence[Incident], last: Incident) -> str:
    """Returns sentences on the failure `last`, in the light of `earlier` ones, or nothing."""
    if last.kind != 'step':
        return ''
    if not _OUT_OF_MEMORY.search(last.error or ''):
        return on_short_batch(run, last.samples)
    alike = [each for each in earlier if each.kind == 'step' and each.first != last.first
             and _OUT_OF_MEMORY.search(each.error or '')] + [last]
    measured = [each.large for each in alike if each.large]
    common = []
    for name in measured[0] if measured else ():
        ratios = sorted({each.get(name, 0) for each in measured})
        if ratios[0]:
            common.append(f'{name} is {ratios[0]:g}{f" to {ratios[-1]:g}" * (len(ratios) > 1)} '
                          'times its usual size')
    shared = [index for index in last.samples if all(index in each.samples for each in alike)]
    if shared and len(alike) > 1:
        common.append(f'sample {name_some(map(str, shared))} is in each')
    what = 'This batch ran out of memory' if len(alike) == 1 else (
        f'Batches run out of memory now and then, at iterations '
        f'{name_some(str(each.first) for each in alike)}')
    if not common:
        return f'{what}. Lower the batch size, or use mixed precision.'
    return (f'{what}: {"; ".join(common)}. Limit the size of such samples in the pipeline, or '
            'lower the batch size.')


def _sizes(batch: Any) -> Counter[str]:
    """Returns the number of values in each field, over all samples."""
    sizes: Counter[str] = Counter()
    for path, leaf in leaves(batch):
        if hasattr(leaf, 'shape'):
            name = re.sub(r'\[\d+\]', '', path).strip('.') or 'the batch'
            sizes[name] += math.prod(leaf.shape)
    return sizes


class BatchSizes:
    """Measures the first batches that a launch trains, to compare a failed one with."""

    def __init__(self) -> None:
        self._seen: list[Counter[str]] = []

    def note(self, batch: Any) -> None:
        if len(self._seen) < _BATCHES_MEASURED:
            self._seen.append(_sizes(batch))

    def large_in(self, batch: Any) -> dict[str, float]:
        """Returns the fields that are larger than usual, each with the factor."""
        ratios = {name: round(size / max(median(each[name] for each in self._seen), 1), 1)
                  for name, size in (_sizes(batch) if self._seen else Counter()).most_common()}
        return dict([item for item in ratios.items() if item[1] >= _LARGE][:_FIELDS_NAMED])
