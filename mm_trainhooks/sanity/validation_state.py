"""Finds state of the model that a validation changes, and that the next training step reads."""
from __future__ import annotations

import itertools
from typing import Any, Dict, NamedTuple, Tuple

import numpy as np
import torch

from ..base import attributes
from ..base.contents import checksum, has_values, leaves
from ..base.text import name_some
from ..base.torch_internals import MODULE_FIELDS, module_tensors
from ..checkpoints.weights import unwrapped_modules
from . import internals
from .access_trace import AccessTrace
from .check import Check, sample_of

_VALIDATIONS = 2  # that are checked in a launch
_MOST_LEAVES, _MOST_VALUES = 64, 1 << 16

Marks = Dict[str, Any]  # for each leaf of an attribute
Slot = Tuple[str, str]  # the path of a module, and the name of an attribute


class _Array(NamedTuple):
    shape: tuple[int, ...]
    checksum: int


def _mark(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _Array(tuple(leaf.shape), checksum(sample_of(leaf, _MOST_VALUES))) if (
            has_values(leaf) and not leaf.is_sparse) else None
    if isinstance(leaf, np.ndarray):
        return _Array(leaf.shape, checksum(leaf.flat[::leaf.size // _MOST_VALUES + 1]))
    return leaf if leaf == leaf else 'NaN'


def _fields(module: torch.nn.Module) -> dict[str, Any]:
    return {**{name: value for name, value in attributes.fields_of(module).items()
               if name not in MODULE_FIELDS}, **module_tensors(module, with_weights=True)}


def _marks(value: Any) -> Marks:
    return {path: _mark(leaf) for path, leaf in itertools.islice(leaves(value), _MOST_LEAVES)}


def _shapes(marks: Marks) -> dict[str, Any]:
    return {path: mark.shape for path, mark in marks.items() if isinstance(mark, _Array)}


class _Change(NamedTuple):
    before: Marks
    after: Marks  # the validation

    def leaks(self, trained: Marks, accesses: str, is_cache: bool) -> bool:
        """`trained` is what the step left. `is_cache`: its module's tensors changed shape."""
        if not accesses.startswith('r'):
            return False
        for path, old in self.before.items():
            new: Any = self.after.get(path)
            last: Any = trained.get(path)
            if new == old or last == old or old is None or new is None:
                continue
            if isinstance(old, _Array) and isinstance(new, _Array):
                if old.shape == new.shape:
                    return True
            elif not is_cache and last == new:  # a setting that nothing puts back
                return True
            elif (not is_cache and all(type(each) in (int, float) for each in (old, new, last))
                  and old < new < last and accesses.count('r') > 1):
                return True  # a counter that is read by more than its own `+= 1`
        return False

    def is_a_reset_flag(self, trained: Marks) -> bool:
        """Whether it tells training to clear its memory, as StreamPETR's `test_flag` does."""
        return isinstance(self.before.get(''), bool) and trained == self.before


class ValidationState(Check):
    """Only the batches of a validation count. What hooks do around them is meant."""

    name = 'validation_state'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._checked = 0
        self._modules: dict[str, torch.nn.Module] = {}
        self._before: dict[Slot, Marks] | None = None
        self._changes: dict[Slot, _Change] = {}
        self._trace = AccessTrace(())
        self._validated = self._was_training = False

    @property
    def is_sure(self) -> bool:
        return self._checked > 0

    def _snapshot(self) -> dict[Slot, Marks]:
        self._modules = unwrapped_modules(self.run.model)
        return {(path, name): _marks(value) for path, module in self._modules.items()
                for name, value in _fields(module).items()}

    def _present(self, slot: Slot) -> Marks:
        return _marks(_fields(self._modules[slot[0]]).get(slot[1]))

    def on_validation_begin(self) -> None:
        if not self._validated and self._checked < _VALIDATIONS and self.launch.steps and (
                not self.launch.finished):
            self._validated, self._was_training = True, self.run.model.training

    def on_validation_batch(self, more: bool) -> None:
        if not self._validated:
            return
        if self._before is None:
            self._before = self._snapshot()
        elif not more:
            self._changes = {slot: _Change(self._before[slot], marks)
                             for slot, marks in self._snapshot().items()
                             if self._before.get(slot, marks) != marks}

    def on_train_step(self) -> None:
        if not self._validated:
            return
        if self._was_training and not self.run.model.training:
            self.found['eval mode'] = (
                'The model is still in eval mode after the validation. So it trains without '
                'dropout and with frozen BatchNorm statistics, until the next epoch. Call '
                'model.train() after the validation, or validate only at the end of an epoch.')
        # A hook may have put a value back, as EMA hooks do. torch.compile would start over.
        self._changes = {} if internals.has_compiled() else {
            slot: change for slot, change in self._changes.items()
            if self._present(slot) == change.after}
        self.close()
        self._trace = AccessTrace([(self._modules[path], name) for path, name in self._changes])

    def on_step_outputs(self) -> None:
        if not self._validated:
            return
        self.close()
        trained = {slot: self._present(slot) for slot in self._changes}
        accesses = {(path, name): self._trace.of(self._modules[path], name)
                    for path, name in self._changes}
        caches = {path for (path, _), change in self._changes.items()
                  if _shapes(change.before) != _shapes(change.after)}
        leaks = [f'{path}.{name}'.lstrip('.') for (path, name), change in self._changes.items()
                 if change.leaks(trained[path, name], accesses[path, name], path in caches)]
        if leaks and not any(
                change.is_a_reset_flag(trained[slot]) and accesses[slot].startswith('r')
                for slot, change in self._changes.items()):
            self.found['state'] = (
                f'The validation changes {name_some(leaks)}, and the next training step reads '
                'that. So training depends on the validation data, and on how often it validates. '
                'Change it only if self.training, or keep a separate value for validation.')
        self._checked += 1
        self._before, self._changes = None, {}
        self._validated, self.has_news = False, True

    def close(self) -> None:
        self._trace.close()
