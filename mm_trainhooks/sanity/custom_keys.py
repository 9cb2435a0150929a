"""Finds entries of `paramwise_cfg.custom_keys` that match no parameter."""
from __future__ import annotations

import difflib
from typing import Any, Iterator, Mapping

import torch

from ..base.torch_internals import module_parts
from .check import Check
from .recipe import Recipe

_LIKE_A_TYPO = 0.8


class CustomKeys(Check):
    name = 'custom_keys'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        recipe = self.run.shared(Recipe)
        entries = dict(_entries(recipe.setting(recipe.optimizer_key)))
        names = list(_parameter_names(self.run.model)) if entries else []
        for key, options in entries.items():
            if any(key in name for name in names):
                continue
            likeness, nearest = _nearest(key, names)
            # Stock configs share one list of the names that get no weight decay in any model.
            if likeness >= _LIKE_A_TYPO or dict(options) != {'decay_mult': 0}:
                self.found[key] = (
                    f'The key {key!r} of custom_keys matches no parameter, so {dict(options)} has '
                    f'no effect. The nearest name is {nearest!r}. Correct the key, or remove it.')


def _entries(section: Any) -> Iterator[tuple[str, Any]]:
    """A constructor other than the default one may give the keys another meaning."""
    if isinstance(section, Mapping):
        if 'DefaultOptim' in str(section.get('constructor') or 'DefaultOptim'):
            yield from ((section.get('paramwise_cfg') or {}).get('custom_keys') or {}).items()
        for part in section.values():  # a GAN has a section for each optimizer
            yield from _entries(part)


def _parameter_names(module: torch.nn.Module, prefix: str = '') -> Iterator[str]:
    """Spells them as the stacks do: a shared layer under each name, the model's own with a dot."""
    children, parameters = module_parts(module)
    yield from (f'{prefix}.{name}' for name, value in parameters.items() if value is not None)
    for name, child in children.items():
        if child is not None:
            yield from _parameter_names(child, f'{prefix}.{name}'.lstrip('.'))
            if name in ('module', '_orig_mod'):  # the optimizer may not have seen this wrapper
                yield from _parameter_names(child, prefix)


def _nearest(key: str, names: list[str]) -> tuple[float, str]:
    """Compares the key with each run of as many parts of a name."""
    key = key.strip('.')
    length = key.count('.') + 1
    pieces = {'.'.join(parts[start:start + length]) for parts in (name.split('.') for name in names)
              for start in range(len(parts))}
    return max(((difflib.SequenceMatcher(None, key.lower(), piece.lower()).ratio(), piece)
                for piece in pieces), default=(0, ''))
