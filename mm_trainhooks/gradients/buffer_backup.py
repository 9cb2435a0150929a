"""Undoes what a forward pass did to a model's buffers."""
from __future__ import annotations

import contextlib
import operator
from typing import Any, Iterator

import torch

from ..base.torch_internals import all_buffers

_STATISTICS = ('running_mean', 'running_var')


def _are_flat(tensors: list[torch.Tensor]) -> bool:
    return all(each.dim() == 1 and each.device == tensors[0].device for each in tensors)


def _joined(tensors: list[torch.Tensor], are_flat: bool) -> torch.Tensor:
    if are_flat:
        with contextlib.suppress(RuntimeError):  # one has been reshaped or moved in place
            return torch.cat(tensors)
    device = tensors[0].device
    return torch.cat([each if each.dim() == 1 and each.device == device
                      else each.flatten().to(device) for each in tensors])


class BufferBackup:
    """BatchNorm or a temporal memory keeps a NaN for ever, whether or not weights are updated."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._slots = [(all_buffers(module), name, f'{path}.{name}'.lstrip('.'))
                       for path, module in model.named_modules()
                       for name, buffer in all_buffers(module).items()
                       if buffer is None or buffer.is_floating_point()]
        self._held: list[torch.Tensor | None] = []  # a module may put another tensor in a slot
        self._copied: list[torch.Tensor] = []
        self._names: list[str] = []  # of those
        self._statistics: list[torch.Tensor] = []  # those among them that normalise
        self._flat = False, False  # whether those two lists can be joined as they are
        self._any_lazy = False
        self._values: torch.Tensor | None = None

    @torch.no_grad()
    def save(self) -> None:
        held = [buffers.get(name) for buffers, name, _ in self._slots]
        if self._any_lazy or not self._held or not all(map(operator.is_, held, self._held)):
            self._choose(held)
        if self._copied:
            self._values = _joined(self._copied, self._flat[0])

    def _choose(self, held: list[torch.Tensor | None]) -> None:
        is_lazy: Any = torch.nn.parameter.is_lazy
        named = {path: each for (_, _, path), each in zip(self._slots, held)
                 if each is not None and not is_lazy(each) and each.is_floating_point()
                 and each.layout == torch.strided}
        self._held, self._any_lazy = held, any(map(is_lazy, held))
        self._names, self._copied = list(named), list(named.values())
        self._statistics = [each for path, each in named.items() if path.endswith(_STATISTICS)]
        self._flat = _are_flat(self._copied), _are_flat(self._statistics)

    def _saved(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        if self._copied and self._values is not None:
            parts = self._values.split([each.numel() for each in self._copied])
            for name, buffer, part in zip(self._names, self._copied, parts):
                yield name, buffer, part.view(buffer.shape).to(buffer)

    @torch.no_grad()
    def restore(self) -> None:
        for (buffers, name, _), held in zip(self._slots, self._held):
            buffers[name] = held
        for _, buffer, before in self._saved():
            if not torch.equal(buffer, before):
                buffer.data.copy_(before)  # another optimizer's graph may still hold it

    def sum_of_statistics(self) -> torch.Tensor | None:
        """Returns a number that is finite if all running statistics are, left on its device."""
        if not self._statistics:
            return None
        return _joined(self._statistics, self._flat[1]).sum(dtype=torch.float32)

    @torch.no_grad()
    def spoilt(self, only_statistics: bool) -> list[str]:
        """Returns the names of the buffers that were finite when saved, and are not now."""
        now: dict[str, Any] = {path: buffers.get(name) for buffers, name, path in self._slots}
        return [name for name, _, before in self._saved()
                if (name.endswith(_STATISTICS) or not only_statistics)
                and isinstance(now[name], torch.Tensor) and not now[name].isfinite().all()
                and before.isfinite().all()]
