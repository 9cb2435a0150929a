"""Remembers what a set of objects held, so as to tell later which attributes have changed."""
from __future__ import annotations

import contextlib
import enum
import functools
import io
import queue
import weakref
import zlib
from collections import deque
from pathlib import PurePath
from typing import Any, Callable, Container, Dict, Iterable, Iterator, Mapping, Tuple

import numpy as np
import torch

from ...base import attributes, generators, torch_internals
from ...base.attributes import ATOMS
from ...base.contents import checksum, digest, has_values
from ...base.patching import class_names, has_state
from ...checkpoints.weights import unwrapped_modules
from ...data.annotations.tables import Packed
from .holders import GONE, Holder, Structure
from .nests import fingerprint

Slot = Tuple[str, str]  # the path of a holder, and the name of an attribute
Marks = Dict[str, Dict[str, Any]]  # by path and name: equal as long as the values are the same

_DEEPEST = 10
# A longer nest is summed up as a whole, or in data, where it is annotations, only counted.
_MOST_ITEMS, _MOST_ITEMS_IN_DATA = 2000, 50
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)


def is_declared(value: Any) -> bool:
    """An optimizer, a scheduler or a scaler: torch's objects, with state of their own."""
    return has_state(value) and not isinstance(value, (torch.nn.Module, type)) and any(
        attributes.package_of(base) == 'torch' for base in type(value).__mro__)


def holds_items(value: Any) -> bool:
    """A queue or an array of objects."""
    return issubclass(type(value), queue.Queue) or (
        type(value) is np.ndarray and value.dtype == object)


def items_of(container: Any) -> tuple[Any, ...]:
    if isinstance(container, queue.Queue):
        with container.mutex:
            return tuple(container.queue)
    return tuple(container.flat if isinstance(container, np.ndarray) else container)


class Survey:
    """Whatever it has seen has a name, which is the same in the next launch.

    `foreign(kind)` says which objects not to look into. Without a `model`, it is one of data.
    """

    def __init__(self, foreign: Callable[[type], bool], model: torch.nn.Module | None = None,
                 given: Mapping[str, Any] | None = None) -> None:
        self._foreign = foreign
        self._model = model
        self._given = {id(value) for value in (given or {}).values()}
        self.holders: dict[str, Holder] = {}
        self.classes: dict[str, type] = {}
        self._marks: Marks = {}
        self._sums: dict[Slot, list[Any]] = {}
        self._objects: dict[str, Callable[[], Any]] = {}
        self._names: dict[int, str] = {}
        self._queue: deque[Holder] = deque()
        self._discovering: tuple[Holder, str] | None = None
        self._count = 0
        self._contents: list[Any] = []  # the tensors and arrays in the attribute being marked
        self._weights: dict[int, list[tuple[str, torch.Tensor]]] | None = None
        for name, value in (given or {}).items():
            self._register(name, value)

    def name_of(self, value: Any) -> str | None:
        name = self._names.get(id(value))
        return name if name is not None and self.find(name) is value else None

    def find(self, name: str | None) -> Any:
        return self._objects[name]() if name in self._objects else None

    def is_given(self, value: Any) -> bool:
        return id(value) in self._given

    def weight_behind(self, tensor: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        """The model's tensor whose memory this one shares, with its name."""
        if self._weights is None:
            self._weights = {}
            for name, weight in self.model_tensors().items():
                self._weights.setdefault(torch_internals.storage_address(weight), []).append(
                    (name, weight))
            self._weights.pop(0, None)
        sharing = self._weights.get(torch_internals.storage_address(tensor), [])
        return next((each for each in sharing if each[1].data_ptr() == tensor.data_ptr()),
                    sharing[0] if sharing else None)

    def model_tensors(self) -> dict[str, torch.Tensor]:
        modules = unwrapped_modules(self._model) if self._model is not None else {}
        return {f'{path}.{name}': tensor for path, module in modules.items()
                for name, tensor in {**torch_internals.module_parts(module)[1],
                                     **torch_internals.own_buffers(module)}.items()
                if tensor is not None and has_values(tensor)}

    def is_late(self, key: str) -> bool:
        """Whether training has made this one of `model_tensors`."""
        path, _, name = key.rpartition('.')
        holder = self.holders.get(f'model.{path}'.rstrip('.'))
        return holder is not None and any(
            field.partition(' ')[2] == name for field in holder.late_tensors())

    # Taking stock.

    def add_model(self) -> None:
        """Also its layers that are new since the last call."""
        assert self._model is not None
        for name, module in unwrapped_modules(self._model).items():
            path = f'model.{name}'.rstrip('.')
            if self.name_of(module) not in self.holders:
                self._enqueue(Holder(path, module, self.holders.get(path.rpartition('.')[0]), True))

    def add(self, path: str, instance: Any, ignored: frozenset[str] = frozenset()) -> None:
        self._enqueue(Holder(path, instance, None, ignored=ignored))

    def _enqueue(self, holder: Holder) -> None:
        self.holders[holder.path] = holder
        self._register(holder.path, holder.instance)
        self._queue.append(holder)
        for base in holder.kind.__mro__ if holder.depth == 0 else ():
            if self.name_of(base) is None and not attributes.is_the_stacks(base) and (
                    attributes.package_of(base) not in ('torch', 'builtins', 'abc', 'typing')):
                self._register(f'class {base.__module__}.{base.__qualname__}', base)
                self._enqueue(Holder(self._names[id(base)], base, None))

    def _register(self, name: str, value: Any) -> None:
        self._names[id(value)] = name
        # Weakly, so that a tensor which training replaces is freed.
        self._objects[name] = weakref.ref(value) if isinstance(
            value, (torch.Tensor, np.ndarray)) else lambda: value
        self.classes[class_key(type(value))] = type(value)

    def settle(self, slots: Iterable[Slot] = (), sums: bool = True) -> None:
        """Take all that was added, and these attributes, as they now are.

        Without `sums`, their tensors count as changed when contents are compared.
        """
        self._weights = None
        for path, name in slots:
            holder = self.holders[path]
            self._take(holder, {name: holder.fields().get(name, GONE)}, sums)
        while self._queue:
            holder = self._queue.popleft()
            self._marks[holder.path] = {}
            self._take(holder, holder.fields(), sums)

    def _take(self, holder: Holder, fields: dict[str, Any], sums: bool) -> None:
        marks = self._marks.setdefault(holder.path, {})
        for name, value in fields.items():
            self._discovering, self._count, self._contents = (holder, name), 0, []
            marks[name] = self._mark(value)
            if self._contents:
                self._sums[holder.path, name] = list(map(checksum, self._contents)) if sums else []
            if value is GONE:
                del marks[name]
        self._discovering, self._contents = None, []

    def checksums(self) -> Mapping[Slot, list[Any]]:
        return self._sums

    # Comparing.

    def marks(self) -> Marks:
        self._weights = None
        marks = {path: {name: value if type(value) in ATOMS else self._mark(value)
                        for name, value in holder.fields().items()}
                 for path, holder in self.holders.items()}
        self._contents = []
        return marks

    def changed(self, since: Marks | None = None, now: Marks | None = None) -> list[Slot]:
        """By default, since each attribute was settled. Sees most changes inside tensors."""
        since = self._marks if since is None else since
        slots = []
        for path, marks in (self.marks() if now is None else now).items():
            before = since.get(path, marks)
            if marks != before:
                slots += [(path, name) for name in {**before, **marks}
                          if [before.get(name, GONE)] != [marks.get(name, GONE)]]  # NaN is NaN
        return slots

    def changed_inside(self, known: Container[Slot]) -> Iterator[Slot]:
        """Writes through `.data` or to an array leave no trace but in the values."""
        for (path, name), sums in self._sums.items():
            if (path, name) not in known:
                self._contents = []
                self._mark(self.holders[path].fields().get(name))
                if list(map(checksum, self._contents)) != sums:
                    yield path, name
        self._contents = []

    def first_mark(self, slot: Slot) -> Any:
        return self._marks.get(slot[0], {}).get(slot[1], GONE)

    def _mark(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if issubclass(kind, Packed):
            return id(value), value.edits
        if kind is Structure:
            return self._mark_structure(value)
        if issubclass(kind, torch.Tensor):
            return self._mark_tensor(value)
        if issubclass(kind, torch.nn.Module):
            self._discover(value, not self._foreign(kind))
            return Structure((id(value),))
        if issubclass(kind, (np.generic, enum.Enum, PurePath, complex)):
            return repr(value)
        is_config = issubclass(kind, dict) and kind is not dict and 'ConfigDict' in class_names(
            value)
        if depth < _DEEPEST and not is_config and (issubclass(kind, _CONTAINERS) or (
                self._model is not None and holds_items(value))):
            return self._mark_container(value, depth)
        self._discover(value, is_config or not (
            self._foreign(kind) or issubclass(kind, (*_CONTAINERS, *generators.KINDS))))
        if kind is np.ndarray and not value.dtype.hasobject:
            self._contents.append(value)
        elif issubclass(kind, generators.KINDS) and generators.is_private(value):
            return id(value), digest(value)
        elif self._model is not None and not self.is_given(value):
            if hasattr(kind, '__next__') and not issubclass(kind, io.IOBase):
                return object()  # where an iterator stands cannot be seen
            if is_declared(value):
                return id(value), digest(value.state_dict())
            if kind in attributes.PYTHON_ARRAYS:
                return id(value), zlib.crc32(value)
        return Structure((id(value),))

    def _mark_structure(self, value: Structure) -> Any:
        for part in value.parts if self._discovering else ():
            self._discover(part, False)
        return Structure(tuple(map(id, value.parts)))

    def _mark_tensor(self, tensor: torch.Tensor) -> Any:
        self._discover(tensor, False)
        if not has_values(tensor):
            return Structure((id(tensor),))
        if self.weight_behind(tensor) is not None:
            return id(tensor), 'weight'
        self._contents.append(tensor)
        with contextlib.suppress(RuntimeError):  # a tensor from inference mode has no version
            return id(tensor), torch_internals.version_of(tensor)
        return id(tensor), None

    def _mark_container(self, container: Any, depth: int) -> Any:
        self._discover(container, False)
        items = (*container, *container.values()) if isinstance(container, dict) else (
            items_of(container))
        if ATOMS.issuperset(map(type, items)):
            return type(container), items
        length = len(container if isinstance(container, dict) else items)
        if self._model is None and length > _MOST_ITEMS_IN_DATA:
            return type(container), id(container), len(items), id(items[-1])
        if length > _MOST_ITEMS:
            return type(container), id(container), fingerprint(items, self._is_plain_data)
        return type(container), tuple(map(functools.partial(self._mark, depth=depth + 1), items))

    def _is_plain_data(self, value: Any) -> bool:
        return not (self._foreign(type(value)) or self.name_of(value) in self.holders
                    or self.is_given(value))

    def _discover(self, value: Any, holds_state: bool) -> None:
        if self._discovering is None or value is None:
            return
        holder, attribute = self._discovering
        name = f'{holder.path}.{attribute}' + (f'#{self._count}' if self._count else '')
        self._count += 1
        if self.name_of(value) is not None:
            # Another launch may have met it here first.
            self._objects.setdefault(name, self._objects[self._names[id(value)]])
        elif holds_state and holder.depth < _DEEPEST:
            self._enqueue(Holder(name, value, holder))
        else:
            self._register(name, value)


def class_key(kind: type) -> str:
    return f'{kind.__module__}:{kind.__qualname__}'
