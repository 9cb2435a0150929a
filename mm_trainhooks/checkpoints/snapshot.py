"""A copy of the state that training can no longer change, in buffers that are used again."""
from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from ..base.devices import on_accelerator
from .plain import map_tensors


class Snapshotter:
    """Each `take` overwrites the one before, so that write must have finished."""

    def __init__(self) -> None:
        self._buffers: dict[Any, list[torch.Tensor]] = {}

    def take(self, state: Any) -> Any:
        free, self._buffers = self._buffers, defaultdict(list)
        for buffers in free.values():
            buffers.reverse()
        copies: dict[Any, torch.Tensor] = {}
        devices = set()

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.cpu().clone()
            form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
            identity = (tensor.data_ptr(), form)  # tied weights stay tied, and are stored once
            if identity not in copies:
                remote = on_accelerator(tensor.device)
                # Pinned memory lets the copy run at the bus's speed, and without blocking.
                buffer = free[form].pop() if free.get(form) else torch.empty_like(
                    tensor, device='cpu', pin_memory=remote)
                self._buffers[form].append(buffer)
                copies[identity] = buffer.copy_(tensor, non_blocking=remote)
                if remote:
                    devices.add(tensor.device)
            return copies[identity]

        snapshot = map_tensors(state, copy)
        for device in devices:
            torch.cuda.synchronize(device)
        return snapshot

    def take_briefly(self, state: Any) -> Any:
        """Copies no CPU tensor, so the write must end before training goes on."""
        devices = set()
        map_tensors(state, lambda tensor: devices.add(tensor.device.type))
        if devices <= {'cpu'}:
            return state
        return self.take(state) if self._buffers else on_cpu(state)


def on_cpu(state: Any) -> Any:
    return map_tensors(state, lambda tensor: tensor.detach().cpu())
