"""State that each rank has for itself: of hooks, samplers and modules.

A rank's state is a dict of named parts. Rank 0 stores all of its parts, except buffers, which are
in `state_dict`. The others store only the parts that differ from rank 0's, packed into one tensor.
"""
from __future__ import annotations

import base64
import io
from typing import Any, Callable, Dict, Mapping

import numpy as np
import torch

from ..base.contents import digest
from ..base.ranks import Ranks
from . import reading
from .plain import Keys, from_plain, on_device, to_device, to_plain
from .snapshot import on_cpu
from .weights import buffer_slots, device_of, with_keys_of

Parts = Dict[str, Any]
_CPU = torch.device('cpu')
_EXTRA_STATE = '_extra_state'


def part_of(value: Any, name: str, unknown: Callable[[Keys, Any], Any]) -> dict[str, Any]:
    plain, conversions = to_plain(value, lambda keys, item: unknown((name, *keys), item))
    return {'value': plain, 'conversions': conversions, 'on_device': on_device(plain)}


def value_of(part: Mapping[str, Any], device: torch.device = _CPU) -> Any:
    """A fresh copy each time: its receiver may keep it and change it."""
    return from_plain(to_device(part['value'], device, part.get('on_device')), part['conversions'])


def parts_of(owners: Mapping[str, Any], unknown: Callable[[Keys, Any], Any]) -> Parts:
    return {name: part_of(owner.state_dict(), name, unknown) for name, owner in owners.items()}


def module_parts(modules: Mapping[str, torch.nn.Module],
                 unknown: Callable[[Keys, Any], Any]) -> Parts:
    parts = {}
    for label, module in modules.items():
        slots = buffer_slots(module)
        for key, value in module.state_dict().items():
            if key in slots or key.endswith(_EXTRA_STATE):
                parts[f'{label}:{key}'] = part_of(value, key, unknown)
    return parts


def load_module_parts(modules: Mapping[str, torch.nn.Module], parts: Parts) -> None:
    for label, module in modules.items():
        state = with_keys_of(module, {
            name[len(label) + 1:]: value_of(part, device_of(module))
            for name, part in parts.items() if name.startswith(f'{label}:')})
        fit_buffers(module, state)
        slots, children = buffer_slots(module), dict(module.named_modules())
        for key, value in state.items():
            owner, _, name = key.rpartition('.')
            if key in slots:
                getattr(*slots[key]).copy_(value)
            elif name == _EXTRA_STATE and owner in children:  # or it has yet to be made
                children[owner].set_extra_state(value)


def fit_buffers(model: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    """A buffer used as a memory may be None, or of another shape, until training fills it."""
    device = device_of(model)
    for key, (module, name) in buffer_slots(model).items():
        current = getattr(module, name)
        if key in saved and (current is None or current.shape != saved[key].shape):
            setattr(module, name, saved[key].to(device, copy=True))


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(on_cpu(value), buffer)
    return buffer.getvalue()


def gather(ranks: Ranks, parts: Parts, modules: Callable[[], Parts] = dict) -> list[Any]:
    """Every rank calls; rank 0 gets the list to store."""
    if ranks.size == 1:
        return [parts]
    everything = {**parts, **modules()}
    digests = {name: digest(part) for name, part in everything.items()}
    of_rank_0 = ranks.share(digests)
    packed = ranks.gather(b'' if ranks.is_main else _dumps(
        {name: part for name, part in everything.items() if digests[name] != of_rank_0.get(name)}))
    return [parts, *(torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for data in packed[1:])]


def as_text(stored: list[Any]) -> str:
    return base64.b64encode(_dumps(stored)).decode()


class StoredRanks:
    def __init__(self, stored: Any, path: str) -> None:
        self._path = path
        self._stored = self._loads(base64.b64decode(stored)) if isinstance(stored, str) else stored

    def _loads(self, data: bytes) -> Any:
        return reading.load(io.BytesIO(data), self._path, {}, verify=False)

    def __len__(self) -> int:
        return len(self._stored)

    def parts(self, rank: int) -> Parts:
        """A rank that the checkpoint doesn't know gets rank 0's."""
        own = self._loads(self._stored[rank].numpy().tobytes()) if 0 < rank < len(self) else {}
        return {**(self._stored[0] if self._stored else {}), **own}


class Attributes:
    """Gives `state_dict` to an object of another library that keeps state and saves none."""

    def __init__(self, owner: Any, *names: str) -> None:
        self._owner = owner
        self._names = names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._owner, name, value)


class ZeroGradients:
    """Which parameters have a gradient of zeros, not None: optimizers still update those.

    With `frozen`, it is those that were frozen after they had trained.
    """

    def __init__(self, model: torch.nn.Module, frozen: bool = False) -> None:
        self._model = model
        self._frozen = frozen

    def state_dict(self) -> list[int]:
        return [index for index, parameter in enumerate(self._model.parameters())
                if parameter.grad is not None and not parameter.grad.is_sparse
                and parameter.requires_grad != self._frozen]

    def load_state_dict(self, indices: list[int]) -> None:
        chosen = set(indices)
        for index, parameter in enumerate(self._model.parameters()):
            if index in chosen and (self._frozen or parameter.requires_grad) and (
                    parameter.grad is None):
                parameter.grad = torch.zeros_like(parameter)
