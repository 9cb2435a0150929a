"""Finds layers that a module keeps in a plain list or dict, where torch does not see them."""
from __future__ import annotations

import itertools
from typing import Any, Iterator

import torch

from ..base.contents import checksum, has_values
from ..base.torch_internals import MODULE_FIELDS
from ..checkpoints.weights import unwrapped_modules
from .check import FEW_STEPS, Check, Messages, is_named_as_a_teacher, optimized

_DEEPEST, _MOST_ITEMS = 3, 1000


def _trainable_in(value: Any, depth: int = 0) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yields each tensor that could learn, with its layer, or with None if it has none."""
    if isinstance(value, torch.nn.Module):
        yield from ((layer, each) for layer in value.modules()
                    for each in layer.parameters(recurse=False) if each.requires_grad)
    elif isinstance(value, torch.Tensor):
        if value.requires_grad and value.is_leaf:
            yield None, value
    elif isinstance(value, (list, tuple, set, dict)) and depth < _DEEPEST:
        for item in itertools.islice(dict.values(value) if isinstance(value, dict) else value,
                                     _MOST_ITEMS):
            yield from _trainable_in(item, depth + 1)


class UnregisteredLayers(Check):
    """Teachers and EMA copies are hidden on purpose. They get no gradient, or are in eval mode."""

    name = 'unregistered_layers'
    patience = FEW_STEPS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        known = {*map(id, self.run.model.parameters()), *optimized(self.run)}
        self._hidden = [
            (f'{path}.{name}'.lstrip('.'), type(value).__name__, layer, tensor, checksum(tensor))
            for path, module in unwrapped_modules(self.run.model).items()
            for name, value in vars(module).items()
            # A module can get here only by going around `__setattr__`, which is meant.
            if name not in MODULE_FIELDS and not isinstance(value, torch.nn.Module)
            for layer, tensor in _trainable_in(value)
            if id(tensor) not in known and has_values(tensor) and not is_named_as_a_teacher(name)]

    def judge(self, reports: list[Any]) -> Messages:
        if not self.is_sure:
            return {}
        known = {*map(id, self.run.model.parameters()), *optimized(self.run)}
        found = {}
        for attribute, kind, layer, tensor, start in self._hidden:
            if (attribute not in found and id(tensor) not in known and tensor.grad is not None
                    and (layer is None or layer.training) and checksum(tensor) == start):
                holder = ('nn.Parameter' if kind == 'Tensor' else
                          f'nn.{"Module" if layer else "Parameter"}'
                          f'{"Dict" if "dict" in kind.lower() else "List"}')
                found[attribute] = (
                    f'{attribute} is a plain {kind} with weights that the loss depends on. torch '
                    f'does not see them, so they are neither trained nor saved. Use {holder}.')
        return found
