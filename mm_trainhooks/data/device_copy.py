"""Copies a batch to the GPU while the step before it computes."""
from __future__ import annotations

from typing import Any, Callable, MutableMapping, NamedTuple

import torch

from ..base.patching import class_names

Move = Callable[[torch.Tensor], torch.Tensor]
_PLAIN = (str, bytes, int, float, type(None))


def move_tensors(value: Any, move: Move) -> Any:
    """Replace the tensors that the stack would move to the device, in place where possible.

    A data sample's metainfo and a `cpu_only` DataContainer stay, as they would there.
    """
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list):
        value[:] = [move_tensors(item, move) for item in value]
    elif isinstance(value, tuple):
        items = [move_tensors(item, move) for item in value]
        return type(value)(*items) if hasattr(value, '_fields') else type(value)(items)
    elif isinstance(value, MutableMapping):
        for key, item in list(value.items()):
            value[key] = move_tensors(item, move)
    elif 'BaseDataElement' in class_names(value):
        _move_fields(value, move)
    elif 'DataContainer' in class_names(value) and not value.cpu_only:
        data = move_tensors(value.data, move)
        if data is not value.data:
            return type(value)(data, value.stack, value.padding_value, pad_dims=value.pad_dims)
    return value


def _move_fields(sample: Any, move: Move) -> None:
    for name, field in list(sample.items()):
        if isinstance(field, torch.Tensor):
            setattr(sample, name, move(field))
        elif 'BaseDataElement' in class_names(field):
            _move_fields(field, move)
        elif hasattr(field, 'to') and isinstance(
                getattr(field, '__dict__', {}).get('tensor'), torch.Tensor):
            field.tensor = move(field.tensor)  # the boxes and points of mmdet and mmdet3d


class Copying(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    done: Any  # a CUDA event


class CudaCopier:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def start(self, batch: Any) -> Copying:
        """Any thread may call. torch keeps a pinned block from reuse until its copy is done."""
        copies = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device.type != 'cpu' or tensor.layout != torch.strided:
                return tensor
            if not tensor.is_pinned():
                # `pin_memory()` keeps the strides, and so fails on an expanded tensor.
                tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            copies.append(tensor.to(self._device, non_blocking=True))
            return copies[-1]

        # A new thread is on device 0. With `torch.cuda.device` it would go back there afterwards,
        # and each rank would open a context on that GPU.
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            batch = move_tensors(batch, copy)
        return Copying(batch, copies, self._stream.record_event())

    def finish(self, copying: Copying) -> Any:
        """Call this in the training thread. Its stream waits for the copy; the thread doesn't."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copying.done)
        for tensor in copying.tensors:
            # Or the side stream could reuse the memory while a kernel still reads it.
            tensor.record_stream(stream)
        return copying.batch
