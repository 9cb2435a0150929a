"""Compares saved weights with a model, and finds those that are not finite."""
from __future__ import annotations

from typing import Any, Container, Mapping, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ..base.text import name_some
from ..base.torch_internals import own_buffers

# With MMEngine's EMAHook the first holds the average and the second the live weights.
_WEIGHT_KEYS = ('state_dict', 'ema_state_dict')


def nonfinite(weights: Mapping[str, Any]) -> list[str]:
    # The sum is much the cheaper test, but it can overflow by itself.
    return [name for name, value in weights.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
            and not is_lazy(value) and value.layout == torch.strided and value.element_size() > 1
            and not torch.isfinite(value.sum()) and not torch.isfinite(value).all()]


def nonfinite_in(checkpoint: Mapping[str, Any], exempt: Container[str]) -> list[str]:
    """`exempt` names tensors that hold infinities by design, such as attention masks."""
    names = (name[len('module.'):] if key == 'ema_state_dict' else name
             for key in _WEIGHT_KEYS for name in nonfinite(checkpoint.get(key, {})))
    return [name for name in dict.fromkeys(names) if name not in exempt]


def buffer_slots(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    return {f'{prefix}.{name}'.lstrip('.'): (module, name)
            for prefix, module in model.named_modules() for name in own_buffers(module)}


class Mismatch(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, str]

    @classmethod
    def between(cls, model: torch.nn.Module, saved: Mapping[str, Any],
                free: Container[str] = ()) -> Mismatch:
        """Keys in `free` may come, go and change their shape."""
        own = model.state_dict()
        return cls(
            [key for key in own if key not in saved and not key.endswith('num_batches_tracked')],
            [key for key in saved if key not in own and key not in free],
            {key: f'{key} (saved {tuple(saved[key].shape)}, model {tuple(value.shape)})'
             for key, value in own.items()
             if key in saved and key not in free and isinstance(value, torch.Tensor)
             and not is_lazy(value) and value.shape != getattr(saved[key], 'shape', value.shape)})

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        groups = {'missing from the file': self.missing, 'unexpected in the file': self.unexpected,
                  'of another shape': list(self.misshapen.values())}
        return '; '.join(f'{len(names)} {label}: {name_some(names)}'
                         for label, names in groups.items() if names)
