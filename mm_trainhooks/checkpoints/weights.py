"""Compares saved weights with a model, and finds those that are not finite."""
from __future__ import annotations

from collections import OrderedDict
from typing import Any, Callable, Container, Mapping, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..base import torch_internals
from ..base.text import name_some
from ..base.torch_internals import own_buffers
from .late_keys import plain_key, transient_keys

# With MMEngine's EMAHook the first holds the average and the second the live weights.
_WEIGHT_KEYS = ('state_dict', 'ema_state_dict')
# Once one of these is infinite, its parameter stands still or turns to NaN.
_MOMENTS = ('exp_avg', 'max_exp_avg', 'momentum_buffer', 'square_avg')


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
    return [name for name in dict.fromkeys(names) if name not in exempt] + nonfinite({
        f"the optimizer's {key} for parameter {number}": value
        for each in optimizer_states(checkpoint) for number, state in each.get('state', {}).items()
        if isinstance(state, Mapping) for key, value in state.items()
        if str(key).startswith(_MOMENTS)})


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def optimizer_states(checkpoint: Mapping[str, Any]) -> list[Any]:
    state = checkpoint.get('optimizer') or {}
    return [state] if 'param_groups' in state else list(state.values())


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
        own, transient = model.state_dict(), transient_keys(model)
        return cls(
            [key for key in own if key not in saved and not key.endswith('num_batches_tracked')],
            [key for key in saved
             if key not in own and key not in free and plain_key(key) not in transient],
            {key: f'{key} (saved {tuple(saved[key].shape)}, model {tuple(value.shape)})'
             for key, value in own.items()
             if key in saved and key not in free and isinstance(value, torch.Tensor)
             and not is_lazy(value) and value.shape != getattr(saved[key], 'shape', value.shape)})

    def without(self, excused: Callable[[str], bool]) -> Mismatch:
        return Mismatch([key for key in self.missing if not excused(key)],
                        [key for key in self.unexpected if not excused(key)],
                        {key: text for key, text in self.misshapen.items() if not excused(key)})

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        groups = {'missing from the file': self.missing, 'unexpected in the file': self.unexpected,
                  'of another shape': list(self.misshapen.values())}
        return '; '.join(f'{len(names)} {label}: {name_some(names)}'
                         for label, names in groups.items() if names)


def unwrapped_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """As `named_modules`, looking through the DDP wrappers that a GAN has around its parts."""
    modules: dict[str, torch.nn.Module] = {}
    seen = set()

    def visit(name: str, module: Any) -> None:
        while isinstance(module, DistributedDataParallel):
            module = module.module
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            modules[name] = module
            for key, child in torch_internals.module_parts(module)[0].items():
                visit(f'{name}.{key}'.lstrip('.'), child)

    visit('', model)
    return modules


def _renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> Any:
    renamed: Any = OrderedDict((rename(key), value) for key, value in weights.items())
    renamed._metadata = {rename(f'{key}.')[:-1]: value
                         for key, value in getattr(weights, '_metadata', {}).items()}
    return renamed


def for_stock_loader(model: torch.nn.Module, weights: Mapping[str, Any]) -> Any:
    """Both stacks' loaders look through inner DDP wrappers, whose keys `state_dict` has."""
    wrappers = [name for name, module in model.named_modules()
                if name and isinstance(module, DistributedDataParallel)]

    def rename(key: str) -> str:
        for name in reversed(wrappers):
            if key.startswith(f'{name}.module.'):
                key = f'{name}.{key[len(name) + len(".module."):]}'
        return key

    return _renamed(weights, rename) if wrappers else weights


def with_keys_of(model: torch.nn.Module, weights: Mapping[str, Any]) -> Any:
    own = {plain_key(key): key for key in model.state_dict()}
    missing = set(own.values()) - weights.keys()

    def rename(key: str) -> str:
        live = own.get(plain_key(key))
        return live if live in missing else key

    return _renamed(weights, rename) if any(rename(key) != key for key in weights) else weights
