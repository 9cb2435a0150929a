"""Looks at the state of a user's metric or model: whether it has changed, and putting it back."""
from __future__ import annotations

import contextlib
import io
import operator
import pickle
from collections import deque
from typing import Any, Iterable

import numpy as np
import torch

from ..base import generators, torch_internals
from ..base.attributes import ATOMS, fields_of, is_machinery, loads_data, package_of, put_field
from ..base.contents import has_values
from ..base.patching import class_names

_SEQUENCES = (list, tuple, set, frozenset, deque)
_MOST_OBJECTS = 2000  # below one attribute of a metric
_MOST_OBJECTS_IN_A_BACKUP = 300_000
_MOST_BYTES_HASHED = 16 << 20
_MOST_BYTES_CARRIED = 1 << 20
# Their threads and their other ends stay with the trainer when it forks.
_TIED_TO_THE_TRAINER = {'Pool', 'Executor', 'Thread', 'Queue', 'SimpleQueue', 'Popen', 'socket',
                        'BaseProxy', 'Connection', 'SummaryWriter'}


def _has_fields(value: Any) -> bool:
    kind: Any = type(value)
    return not (is_machinery(kind) or loads_data(kind) or isinstance(value, torch.Tensor)
                or package_of(kind) == 'mm_trainhooks')


def reachable(roots: Iterable[Any], most: int) -> list[Any]:
    """Returns the roots and what they hold, the nearest first. Datasets are not entered."""
    found = list(roots)
    entered: set[int] = set()
    for value in found:
        if type(value) in ATOMS or id(value) in entered or len(found) >= most:
            continue
        entered.add(id(value))
        items = (dict.values(value) if isinstance(value, dict) else
                 value if isinstance(value, _SEQUENCES) else
                 fields_of(value).values() if _has_fields(value) else ())
        found += [item for item, _ in zip(items, range(most - len(found)))]
    return found


def _mark(value: Any) -> Any:
    if type(value) in ATOMS or isinstance(value, np.generic):
        return repr(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES_HASHED:
        return value.shape, hash(value.tobytes())
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(RuntimeError):  # a tensor from inference mode has no version
            return id(value), torch_internals.version_of(value)
    return len(value) if isinstance(value, (dict, *_SEQUENCES)) else id(value)


def _with_class_attributes(owner: Any) -> dict[str, Any]:
    """Those of a class are named `Class.attribute`."""
    return {**fields_of(owner), **{
        f'{kind.__name__}.{name}': value for kind in reversed(type(owner).__mro__)
        for name, value in vars(kind).items()
        if not name.startswith('__') and not hasattr(type(value), '__get__')}}


def put_changes(owner: Any, changes: dict[str, Any]) -> None:
    classes = {kind.__name__: kind for kind in reversed(type(owner).__mro__)}
    for name, value in changes.items():
        kind, _, attribute = name.partition('.')
        if attribute and kind in classes:
            put_field(classes[kind], attribute, value)
        else:
            put_field(owner, name, value)


def marks(owner: Any) -> dict[str, list[Any]]:
    """For each attribute but `results`, something that differs once the attribute has changed."""
    return {name: list(map(_mark, reachable([value], _MOST_OBJECTS)))
            for name, value in _with_class_attributes(owner).items() if name != 'results'}


def mark_of_all(roots: list[Any]) -> list[Any]:
    """Differs once anything that can be reached from the roots has changed."""
    return list(map(_mark, reachable(roots, _MOST_OBJECTS_IN_A_BACKUP)))


def changed(owner: Any, before: dict[str, list[Any]]) -> list[str]:
    return [name for name, mark in marks(owner).items() if before.get(name) != mark]


def _is_small(value: Any) -> bool:
    parts = reachable([value], _MOST_OBJECTS)
    if len(parts) >= _MOST_OBJECTS or not all(
            type(part) in ATOMS or isinstance(part, (dict, *_SEQUENCES, np.ndarray, np.generic,
                                                     torch.Tensor)) for part in parts):
        return False
    try:
        return len(pickle.dumps(value)) <= _MOST_BYTES_CARRIED
    except Exception:  # a defaultdict with a lambda, for one
        return False


def small_changes(owner: Any, before: dict[str, list[Any]]) -> dict[str, Any]:
    """What a metric has changed in its process and the trainer's copy should have too.

    A large value is taken for a cache, which the next validation fills again. A flag or a new
    attribute may stand for that cache, so then only counts and histories are returned.
    """
    fields, names = _with_class_attributes(owner), changed(owner, before)
    small = {name: fields[name] for name in names if _is_small(fields[name])}
    if len(small) == len(names):
        return small
    return {name: value for name, value in small.items()
            if before.get(name, ['None']) != ['None'] and not isinstance(value, (bool, str))}


def tied_to_the_trainer(owner: Any) -> str | None:
    """Names something that `owner` holds and that a forked process cannot use."""
    for name, value in fields_of(owner).items():
        for part in reachable([value], _MOST_OBJECTS) if name != 'results' else ():
            if isinstance(part, torch.Tensor) and part.device.type not in ('cpu', 'meta'):
                return f'a tensor on {part.device} in `{name}`'
            if type(part) not in ATOMS and (class_names(part) & _TIED_TO_THE_TRAINER or (
                    isinstance(part, io.IOBase) and not part.closed and part.writable())):
                return f'a {type(part).__name__} in `{name}`'
    return None


class Backup:
    """All that can be reached from some objects: attributes, containers, tensors, generators."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor, bool]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, tuple[str, Any]]] = []
        for value in {id(each): each for each in reachable(roots, _MOST_OBJECTS_IN_A_BACKUP)
                      if type(each) not in ATOMS}.values():
            if isinstance(value, torch.Tensor):
                if value.layout == torch.strided and has_values(value):
                    self._tensors.append((value, value.data, value.data.to('cpu', copy=True),
                                          value.requires_grad))
            elif isinstance(value, np.ndarray):
                self._arrays += [(value, value.copy())] if value.flags.writeable else []
            elif isinstance(value, generators.KINDS):
                if generators.is_private(value):
                    self._generators.append((value, generators.state_of(value)))
            elif isinstance(value, dict):
                self._containers.append((value, dict(value.items())))
            elif isinstance(value, (list, set, deque)):
                self._containers.append((value, list(value)))
            elif _has_fields(value) and hasattr(value, '__dict__'):
                self._containers.append((vars(value), dict(vars(value))))

    def restore(self) -> None:
        for container, saved in self._containers:
            items = (container.values(), saved.values()) if isinstance(saved, dict) else (
                container, saved)
            if len(container) != len(saved) or any(map(operator.is_not, *items)):
                container.clear()
                (container.update if isinstance(container, (dict, set))
                 else container.extend)(saved)
        for tensor, data, values, trainable in self._tensors:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            if not torch.equal(data.cpu(), values):
                data.copy_(values)
            if tensor.requires_grad != trainable:
                tensor.requires_grad_(trainable)
        for array, saved in self._arrays:
            if array.shape == saved.shape:
                array[...] = saved
        for generator, state in self._generators:
            generators.with_state(*state, generator)
