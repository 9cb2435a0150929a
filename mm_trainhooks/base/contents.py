"""Looks inside batches and attributes, whatever classes hold them, and digests what it finds."""
from __future__ import annotations

import enum
import hashlib
import logging
import zlib
from collections import deque
from types import ModuleType
from typing import Any, Iterator, Mapping

import numpy as np
import torch

from . import generators
from .patching import class_names
from .torch_internals import is_inside_vmap

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 1021  # a prime, so that hardly any reordering keeps each value in its column
_DEEPEST = 8  # objects within objects
_VALUES = (torch.Tensor, np.generic, bool, int, float, complex, str, bytes, type(None))
# An object with such a field is a dataset, an optimizer wrapper or a runner, and leads everywhere.
_MACHINERY = {'pipeline', 'dataset', 'optimizer', 'optim_wrapper', 'optim_wrappers'}


def leaves(value: Any, path: str = '', above: tuple[int, ...] = (),
           objects: int = 0) -> Iterator[tuple[str, Any]]:
    """Each tensor, array, number and string in `value`, with the path that leads to it."""
    if isinstance(value, _VALUES) or (isinstance(value, np.ndarray) and value.dtype != object):
        yield path, value
    elif isinstance(value, (enum.Enum, type, torch.dtype)):
        yield path, repr(value)
    elif objects < _DEEPEST and id(value) not in above:
        objects += type(value) not in (dict, list, tuple)
        for step, part in _parts(value):
            yield from leaves(part, (path + step).lstrip('.'), (*above, id(value)), objects)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kinds = () if type(value) in (dict, list, tuple) else class_names(value)
    if isinstance(value, (Mapping, list, tuple, deque)) and not value:
        yield '', type(value).__name__
    elif isinstance(value, Mapping) or 'BaseDataElement' in kinds:
        yield from ((f'.{key}' if isinstance(key, str) else f'[{key!r}]', item) for key, item in (
            value.items() if isinstance(value, Mapping) else value.all_items())
            if isinstance(key, (*_VALUES, tuple)))
    elif 'DataContainer' in kinds:
        yield '', value.data
    elif 'BasePoints' in kinds or 'BaseInstance3DBoxes' in kinds:
        yield '', value.tensor
    elif isinstance(value, (list, tuple, deque, np.ndarray)):
        items = value.flat if isinstance(value, np.ndarray) else value
        yield from ((f'[{index}]', item) for index, item in enumerate(items))
    elif isinstance(value, (set, frozenset)):
        yield '', repr(sorted(repr(item) for item in value if isinstance(item, _VALUES)))
    elif isinstance(value, generators.KINDS):
        kind, state = generators.state_of(value)
        yield '', repr(state) if kind == 'python' else digest(state)
    elif not callable(value) and not isinstance(
            value, (ModuleType, logging.Logger, torch.optim.Optimizer)):
        fields = getattr(value, '__dict__', {})
        if not _MACHINERY & fields.keys():
            yield from ((f'.{name}', item) for name, item in fields.items())


def tensors_in(value: Any, path: str = '') -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, leaf) for name, leaf in leaves(value, path)
            if isinstance(leaf, torch.Tensor) and has_values(leaf))


def has_values(tensor: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_quantized
                or tensor.device.type == 'meta' or getattr(tensor, 'is_nested', False)
                or is_inside_vmap(tensor))


def bytes_in(value: Any) -> int:
    """Returns the size of a tensor or an array of plain values. Anything else has 0."""
    if issubclass(type(value), torch.Tensor) and has_values(value):
        return (dense_values(value) if value.is_sparse else value).numel() * value.element_size()
    return value.nbytes if type(value) is np.ndarray and not value.dtype.hasobject else 0


def dense_values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _digest_leaf(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor) and has_values(leaf):
        leaf = dense_values(leaf).cpu()
        # numpy lacks some of the short float types, and widening loses nothing.
        leaf = (leaf.float() if leaf.is_floating_point() and leaf.element_size() < 4
                else leaf).numpy()
    data = (repr((leaf.dtype.str, leaf.shape)).encode() + leaf.tobytes()
            if isinstance(leaf, np.ndarray) else ascii(leaf).encode())
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def digests(value: Any) -> dict[str, str]:
    return {path: _digest_leaf(leaf) for path, leaf in leaves(value)}


def digest(value: Any) -> str:
    return _digest_leaf(sorted(digests(value).items()))


def checksum(values: Any) -> int:
    """Returns the checksum of a tensor or an array.

    A large tensor is summed where it is, in columns.
    """
    if isinstance(values, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    places = checksum(values.detach().coalesce().indices()) if values.is_sparse else 0
    values = dense_values(values)
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.is_floating_point():
        values = values if values.element_size() in _BITS else values.float()
        values = values.contiguous().view(_BITS[values.element_size()])
    values = values.reshape(-1)
    whole = len(values) // _COLUMNS * _COLUMNS
    if whole:
        values = values.to(torch.uint8) if values.dtype == torch.bool else values
        values = torch.cat([values[:whole].view(-1, _COLUMNS).sum(0, dtype=values.dtype),
                            values[whole:]])
    return places ^ checksum(values.cpu().numpy())
