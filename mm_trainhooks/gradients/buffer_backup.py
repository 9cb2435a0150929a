"""Undoes what a forward pass did to a model's buffers."""
from __future__ import annotations

import torch

from ..base.torch_internals import all_buffers


class BufferBackup:
    """BatchNorm or a temporal memory keeps a NaN for ever, whether or not weights are updated."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._slots = [(buffers, name) for buffers in map(all_buffers, model.modules())
                       for name, buffer in buffers.items()
                       if buffer is None or buffer.is_floating_point()]
        self._held: list[torch.Tensor | None] = []  # a module may put another tensor in a slot
        self._copied: list[torch.Tensor] = []
        self._values: torch.Tensor | None = None

    @torch.no_grad()
    def save(self) -> None:
        self._held = [buffers.get(name) for buffers, name in self._slots]
        self._copied = [each for each in self._held
                        if each is not None and not torch.nn.parameter.is_lazy(each)
                        and each.is_floating_point() and each.layout == torch.strided]
        if self._copied:
            device = self._copied[0].device
            self._values = torch.cat([each if each.dim() == 1 and each.device == device
                                      else each.flatten().to(device) for each in self._copied])

    @torch.no_grad()
    def restore(self) -> None:
        for (buffers, name), held in zip(self._slots, self._held):
            buffers[name] = held
        if self._copied and self._values is not None:
            for buffer, part in zip(self._copied,
                                    self._values.split([each.numel() for each in self._copied])):
                before = part.view(buffer.shape).to(buffer)
                if not torch.equal(buffer, before):
                    buffer.data.copy_(before)  # another optimizer's graph may still hold it
