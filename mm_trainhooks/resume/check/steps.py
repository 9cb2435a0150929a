"""A small record of one step, for the resume check and for `verify`.

Its cost does not grow with the batch or the model, and taking it never waits for the device.
"""
from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
from typing import Any, Dict, Sequence

import numpy as np
import torch

from ...base import shapes
from ...base.contents import digest, has_values, leaves
from ...base.devices import on_accelerator
from ...run.events import Step
from ...run.protocol import Run

Record = Dict[str, Any]
_MOST_LEAVES = 1000  # that are looked at, in a batch or in the outputs
_MOST_ARRAYS, _VALUES_OF_AN_ARRAY = 64, 2048
_MOST_WEIGHTS, _VALUES_OF_A_WEIGHT = 12, 8
_MOST_INDICES = 64


def _is_float(value: Any) -> bool:
    return type(value) is float


_WEIGHTS = [[_is_float]]
SHAPE = {'iteration': shapes.POSITIVE, 'skipped': bool, 'indices': str, 'batch': {str: str},
         'rates': {str: _is_float}, 'losses': {str: _is_float}, 'weights_before': _WEIGHTS,
         'weights': _WEIGHTS, 'variances': _WEIGHTS, 'sums': {str: (_is_float, _is_float)}}


def indices_text(indices: Sequence[Any] | None) -> str:
    """A few numbers are written out. Any other indices are digested."""
    if indices is not None and len(indices) <= _MOST_INDICES and all(
            isinstance(index, numbers.Integral) for index in indices):
        return repr([int(index) for index in indices])
    return f'digest {digest(indices)}'


@functools.lru_cache(maxsize=256)
def _grid(shape: tuple[int, ...], most: int) -> tuple[slice, ...]:
    """Selects at most `most` evenly spread values. The first axis, of samples, is thinned last."""
    counts = list(shape)
    while math.prod(counts) > most:
        axis = max((axis for axis, count in enumerate(counts) if count > 1),
                   key=lambda axis: counts[axis] * (16 if axis else 1))
        counts[axis] = (counts[axis] + 1) // 2
    steps = [max(-(-size // max(count, 1)), 1) for size, count in zip(shape, counts)]
    return tuple(slice(step // 2, None, step) for step in steps)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and has_values(value)


def _some_weights(run: Run) -> list[torch.Tensor]:
    """Biases are left out. Before a norm layer, their gradient is nothing but rounding error."""
    weights = [weight for optimizer in run.optimizers for group in optimizer.param_groups
               for weight in group['params'] if weight.requires_grad and _is_dense(weight)
               and weight.dim() > 1 and weight.is_floating_point()]
    return _spread(weights)


def _some_variances(run: Run) -> list[torch.Tensor]:
    """A norm layer hides a change of scale from the loss, and shows it in its statistics."""
    return _spread([buffer for name, buffer in run.model.named_buffers()
                    if name.endswith('running_var') and _is_dense(buffer)])


def _spread(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return tensors[::max(-(-len(tensors) // _MOST_WEIGHTS), 1)]


class StepRecorder:
    """Build it as a step begins, and call `note_outputs` and `end`. Then `read` gives the record.

    Values on a device are copied in the background, and `is_ready` tells when they have arrived.
    """

    def __init__(self, run: Run, step: Step) -> None:
        self._devices: set[torch.device] = set()
        self._events: list[Any] = []
        self.iteration = step.position.iter + 1
        self._known: Record = {'iteration': self.iteration, 'indices': indices_text(step.indices)}
        # Text is left out, because a path changes when the dataset is moved.
        arrays = ((path, leaf) for path, leaf in itertools.islice(leaves(step.batch), _MOST_LEAVES)
                  if _is_dense(leaf) or (type(leaf) is np.ndarray and leaf.dtype.kind in 'biuf'))
        self._batch = {path: (tuple(leaf.shape), self._sample(leaf, _VALUES_OF_AN_ARRAY))
                       for path, leaf in itertools.islice(arrays, _MOST_ARRAYS)}
        self._watched = _some_weights(run)
        self._weights = {'weights_before': self._sample_each(self._watched)}
        self._rates: dict[str, Any] = {}
        self._losses: dict[str, Any] = {}

    def _sample(self, values: Any, most: int) -> Any:
        """Returns a copy on the host, because the step may change the values in place."""
        if isinstance(values, np.ndarray):
            return np.array(values[_grid(values.shape, most)])
        values = values.detach()[_grid(tuple(values.shape), most)]
        if not on_accelerator(values.device):
            return values.to('cpu', copy=True)
        self._devices.add(values.device)
        return values.to('cpu', non_blocking=True)

    def _sample_each(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [self._sample(tensor, _VALUES_OF_A_WEIGHT) for tensor in tensors]

    def _scalars(self, named: Any) -> dict[str, Any]:
        return {name: value if isinstance(value, numbers.Real) else self._sample(value, 1)
                for name, value in named if isinstance(value, numbers.Real)
                or (_is_dense(value) and value.numel() == 1 and not value.is_complex())}

    def note_outputs(self, run: Run, step: Step) -> None:
        self._rates = self._scalars(_settings(run).items())
        self._losses = self._scalars(
            (path, leaf) for path, leaf in itertools.islice(leaves(step.outputs), _MOST_LEAVES)
            if 'loss' in path.lower())

    def end(self, run: Run, step: Step) -> None:
        self._known['skipped'] = step.passed_over
        self._weights.update(weights=self._sample_each(self._watched),
                             variances=self._sample_each(_some_variances(run)))
        self._events = [torch.cuda.current_stream(device).record_event()
                        for device in self._devices]

    @property
    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def read(self) -> Record:
        """Waits for the device, unless the record is ready."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        batch, sums = {}, {}
        for path, (shape, values) in self._batch.items():
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # a rare type
                batch[path] = f'{list(shape)} {digest(values)}'
                sums.update(_sums(path, torch.as_tensor(values)))
        return {**self._known, 'batch': batch, 'sums': sums,
                'rates': {name: float(value) for name, value in self._rates.items()},
                'losses': {name: float(value) for name, value in self._losses.items()},
                **{key: [each.flatten().tolist() for each in samples]
                   for key, samples in self._weights.items()}}


def _sums(path: str, values: torch.Tensor) -> dict[str, list[float]]:
    """A sum that depends on the order, and its scale. They tell rounding from other data."""
    if not values.is_floating_point():
        return {}
    terms = values.flatten().double() * torch.arange(1, values.numel() + 1, device='cpu')
    return {path: [float(terms.sum()), float(terms.abs().sum())]}


def _settings(run: Run) -> dict[str, Any]:
    """Groups often share their settings, and a model can have one group for each parameter."""
    found, seen = {}, set()
    groups = (group for optimizer in run.optimizers for group in optimizer.param_groups)
    for number, group in enumerate(groups):
        values = {key: group.get(key) for key in ('lr', 'momentum', 'weight_decay')}
        values.update(zip(('beta1', 'beta2'), group.get('betas') or ()))
        alike = tuple(value if isinstance(value, numbers.Real) else value is None
                      for value in values.values())
        if alike not in seen:
            seen.add(alike)
            found.update({f'{key} of parameter group {number}': value
                          for key, value in values.items()})
    return found
