"""Turns state into values that load with `weights_only=True`, and back into the same types."""
from __future__ import annotations

import collections
import itertools
from pathlib import Path, PurePath
from typing import Any, Callable, Iterable, List, Mapping, Tuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

Keys = Tuple[Any, ...]
# Where a value was converted, from which kind, and what else it takes to convert it back.
Conversions = List[Tuple[Keys, str, Any]]

DROP = object()
_AS_IS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}
_RESTORE: dict[str, Callable[[Any, Any], Any]] = {
    'array': lambda value, dtype: value.cpu().numpy().astype(dtype),
    'array_as_list': lambda value, form: np.array(value, dtype=form[0]).reshape(form[1]),
    'scalar': lambda value, dtype: np.dtype(dtype).type(value),
    'set': lambda value, _: set(value),
    'frozenset': lambda value, _: frozenset(value),
    'deque': collections.deque,
    'range': lambda value, _: range(*value),
    'bytes': lambda value, _: value.encode('latin-1'),
    'path': lambda value, _: Path(value),
    'pairs': lambda value, _: dict(value),
    'counter': lambda value, _: collections.Counter(value),
    'defaultdict': lambda value, factory: collections.defaultdict(_FACTORIES[factory], value),
}


def to_plain(value: Any, unknown: Callable[[Keys, Any], Any]) -> tuple[Any, Conversions]:
    """A copy that shares only tensors. `unknown` may raise, substitute, or return `DROP`."""
    conversions: Conversions = []
    return _convert(value, (), conversions, unknown), conversions


def _is_plain_key(key: Any) -> bool:
    return type(key) in _AS_IS or isinstance(key, np.generic) or (
        type(key) is tuple and all(type(item) in _AS_IS for item in key))


def _convert(value: Any, keys: Keys, conversions: Conversions,
             unknown: Callable[[Keys, Any], Any]) -> Any:
    def noted(plain: Any, kind: str, detail: Any = None) -> Any:
        conversions.append((keys, kind, detail))
        return plain

    def items(values: Any) -> list[Any]:
        converted = (_convert(item, (*keys, index), conversions, unknown)
                     for index, item in enumerate(values))
        return [None if item is DROP else item for item in converted]

    if type(value) in _AS_IS:
        return value
    if isinstance(value, torch.Tensor):
        # torch.compile tags tensors with attributes, which would be saved as a call.
        return value.detach() if getattr(value, '__dict__', None) and not is_lazy(value) else value
    if isinstance(value, Mapping):
        plain: Any = collections.OrderedDict() if type(value) is collections.OrderedDict else {}
        paired = not all(map(_is_plain_key, value))
        if paired:
            plain = noted(items(value.items()), 'pairs')
        for key, item in () if paired else value.items():
            key = key.item() if isinstance(key, np.generic) else key
            item = _convert(item, (*keys, key), conversions, unknown)
            if item is not DROP:
                plain[key] = item
        if not paired and type(value) is collections.OrderedDict and hasattr(value, '_metadata'):
            plain._metadata = value._metadata  # module versions, which load_state_dict reads
        factory = getattr(value, 'default_factory', None)
        if isinstance(value, collections.defaultdict) and factory in _FACTORIES.values():
            return noted(plain, 'defaultdict', factory.__name__)  # type: ignore[union-attr]
        return noted(plain, 'counter') if isinstance(value, collections.Counter) else plain
    if isinstance(value, (list, tuple)):
        return items(value) if isinstance(value, list) else tuple(items(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in 'biufU':
        if value.dtype.kind == 'U' or (value.dtype.kind == 'u' and value.itemsize > 1):
            return noted(value.tolist(), 'array_as_list', (value.dtype.str, value.shape))
        return noted(torch.from_numpy(value.copy()), 'array', value.dtype.str)
    if isinstance(value, np.generic) and value.dtype.kind in 'biufU':
        return noted(value.item(), 'scalar', value.dtype.str)
    if isinstance(value, (set, frozenset)):
        return noted(items(value), 'set' if isinstance(value, set) else 'frozenset')
    if isinstance(value, collections.deque):
        return noted(items(value), 'deque', value.maxlen)
    if isinstance(value, range):
        return noted((value.start, value.stop, value.step), 'range')
    if isinstance(value, bytes):
        return noted(value.decode('latin-1'), 'bytes')
    if isinstance(value, PurePath):
        return noted(str(value), 'path')
    return unknown(keys, value)


def from_plain(value: Any, conversions: Iterable[Any]) -> Any:
    """Works in place where it can. Conversions are listed innermost first."""
    for keys, kind, detail in conversions:
        value = _replace(value, tuple(keys), _RESTORE[kind], detail)
    return value


def _replace(holder: Any, keys: Keys, restore: Callable[[Any, Any], Any], detail: Any) -> Any:
    if not keys:
        return restore(holder, detail)
    if isinstance(holder, tuple):
        return tuple(_replace(list(holder), keys, restore, detail))
    # Tools that publish a checkpoint remove keys and keep meta.
    if not isinstance(holder, dict) or keys[0] in holder:
        holder[keys[0]] = _replace(holder[keys[0]], keys[1:], restore, detail)
    return holder


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of plain containers, with `change` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (dict, collections.OrderedDict):
        mapped = value.copy()
        for key, item in value.items():
            mapped[key] = map_tensors(item, change)
        if hasattr(value, '_metadata'):
            mapped._metadata = value._metadata
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def on_device(value: Any) -> list[int]:
    """Which of its tensors, in the order of `map_tensors`, are not on the CPU."""
    tensors: list[torch.Tensor] = []
    map_tensors(value, tensors.append)
    return [number for number, tensor in enumerate(tensors) if tensor.device.type != 'cpu']


def to_device(value: Any, device: torch.device, which: Iterable[int] | None) -> Any:
    """A fresh copy. Without `which`, all but bytes, which are the states of generators, move."""
    numbers, chosen = itertools.count(), set(which or ())

    def place(tensor: torch.Tensor) -> torch.Tensor:
        moves = tensor.dtype != torch.uint8 if which is None else next(numbers) in chosen
        return tensor.to(device if moves else 'cpu', copy=True)

    return map_tensors(value, place)
