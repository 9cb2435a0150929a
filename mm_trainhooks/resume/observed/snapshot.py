"""Remembers what a set of objects held, so as to tell later which attributes have changed.

A mark stands for a value: it is equal as long as the value is, also in another launch.
"""
from __future__ import annotations

import contextlib
import datetime
import enum
import hashlib
import io
import queue
import weakref
import zlib
from collections import deque
from pathlib import PurePath
from typing import Any, Callable, Container, Iterable, Iterator, Mapping, NamedTuple, Tuple

import numpy as np
import torch

from ...base import attributes, generators, torch_internals
from ...base.attributes import ATOMS
from ...base.contents import bytes_in, checksum, digest, has_values
from ...base.patching import class_names, has_state
from ...checkpoints.weights import unwrapped_modules
from ...data.annotations.tables import Packed
from . import nests
from .holders import GONE, Holder, Structure

Slot = Tuple[str, str]  # the path of a holder, and the name of an attribute

SMALL_BYTES = 2**20
_DEEPEST = 10
_SAMPLED_ITEMS, _SAMPLED_BYTES = 50, 32 * 2**20  # of more than this in the data, a sample is read
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_SHOWN_WHOLE = (np.generic, enum.Enum, PurePath, complex, datetime.date, datetime.timedelta)


class Keyed(NamedTuple):
    """The mark of a short dict or list."""

    name: str | None
    kind: str
    order: tuple[Any, ...]
    items: dict[Any, Any]


class Array(NamedTuple):
    """The mark of a tensor or an array."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str
    device: str
    size: int
    checksum: int


class Other(NamedTuple):
    """The mark of any other value: a `name`, a `nest`, a `generator`, or its `text`."""

    kind: str
    value: Any


def marks_in(mark: Any) -> Iterator[Any]:
    if type(mark) in (Keyed, tuple):
        for item in mark.items.values() if type(mark) is Keyed else mark:
            yield from marks_in(item)
    else:
        yield mark


def kinds_in(mark: Any) -> set[Any]:
    return {each.kind if type(each) is Other else type(each) for each in marks_in(mark)}


def keyed(value: Any) -> dict[Any, Any] | None:
    """The items of a dict or a list that is followed key by key."""
    if not issubclass(type(value), (dict, list)) or len(value) > nests.LONG:
        return None
    items = dict(dict.items(value) if isinstance(value, dict) else enumerate(value))
    return items if {str, int}.issuperset(map(type, items)) else None


def is_declared(value: Any) -> bool:
    """An optimizer, a scheduler or a scaler: torch's objects, with state of their own."""
    return has_state(value) and not issubclass(type(value), (torch.nn.Module, type)) and any(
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


def _version(tensor: torch.Tensor) -> int | None:
    with contextlib.suppress(RuntimeError):  # a tensor from inference mode has none
        return torch_internals.version_of(tensor)
    return None


def class_key(kind: type) -> str:
    return f'{kind.__module__}:{kind.__qualname__}'


class AttributeSnapshot:
    """Whatever it has seen has a name, which is the same in the next launch.

    `foreign(kind)` says which objects not to look into. Without a `model`, it is one of data.
    """

    def __init__(self, foreign: Callable[[type], bool], model: torch.nn.Module | None = None,
                 given: Mapping[str, Any] | None = None) -> None:
        self._foreign, self._model = foreign, model
        self._given = {id(value) for value in (given or {}).values()}
        self.holders: dict[str, Holder] = {}
        self.classes: dict[str, type] = {}
        self.starts: dict[str, dict[str, Any]] = {}  # the first marks, by path and name
        self._latest: dict[str, dict[str, Any]] = {}
        self._objects: dict[str, Callable[[], Any]] = {}
        self._names: dict[int, str] = {}
        self._queue: deque[Holder] = deque()
        self._discovering: tuple[Holder, str] | None = None
        self._count = 0
        self.sums: dict[Any, Any] = {}  # of large values. They are read again once this is cleared.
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

    def add_model(self) -> None:
        """Adds the model, or those of its layers that are new since the last call."""
        assert self._model is not None
        for name, module in unwrapped_modules(self._model).items():
            path = f'model.{name}'.rstrip('.')
            if self.name_of(module) not in self.holders:
                self.add(Holder(path, module, self.holders.get(path.rpartition('.')[0]), True))

    def add(self, holder: Holder) -> None:
        self.holders[holder.path] = holder
        self._register(holder.path, holder.instance)
        self._queue.append(holder)
        for base in holder.kind.__mro__ if holder.depth == 0 and self._model is not None else ():
            if self.name_of(base) is None and not attributes.is_the_stacks(base) and (
                    attributes.package_of(base) not in ('torch', 'builtins', 'abc', 'typing')):
                self._register(f'class {base.__module__}.{base.__qualname__}', base)
                self.add(Holder(self._names[id(base)], base, None))

    def _register(self, name: str, value: Any) -> None:
        self._names[id(value)] = name
        # Weakly, so that a large tensor which training replaces is freed.
        self._objects[name] = weakref.ref(value) if bytes_in(value) > SMALL_BYTES else lambda: value
        self.classes[class_key(type(value))] = type(value)

    def settle(self, slots: Iterable[Slot] = ()) -> list[Slot]:
        """Take all that was added, and these attributes, as they now are. Returns them all."""
        self._weights, settled = None, []
        for path, name in slots:
            holder = self.holders[path]
            settled += self._take(holder, {name: holder.fields().get(name, GONE)})
        while self._queue:
            holder = self._queue.popleft()
            self.starts[holder.path], self._latest[holder.path] = {}, {}
            settled += self._take(holder, holder.fields())
        return settled

    def _take(self, holder: Holder, fields: dict[str, Any]) -> list[Slot]:
        for name, value in fields.items():
            self._discovering, self._count = (holder, name), 0
            self.starts[holder.path][name] = self._latest[holder.path][name] = self.mark(value)
        self._discovering = None
        return [(holder.path, name) for name in fields]

    def changes(self, skip: Container[Slot]) -> dict[Slot, tuple[Any, Any]]:
        """Each attribute that has changed since the last call, with its old and its new mark."""
        self._weights, changed = None, {}
        for path, holder in self.holders.items():
            before = self._latest[path]
            self._latest[path] = now = {
                name: before.get(name, GONE) if (path, name) in skip else self.mark(value)
                for name, value in holder.fields().items()}
            for name in {**before, **now} if now != before else ():
                if before.get(name, GONE) != now.get(name, GONE) and (path, name) not in skip:
                    changed[path, name] = before.get(name, GONE), now.get(name, GONE)
        return changed

    def start(self, slot: Slot) -> Any:
        return self.starts[slot[0]].get(slot[1], GONE)

    def with_contents(self, mark: Any, above: tuple[str, ...] = ()) -> Iterator[Any]:
        """The marks in a mark, and the first marks of the plain objects that it names."""
        for each in marks_in(mark):
            holder = self.holders.get(each.value) if type(each) is Other else None
            if holder is not None and holder.depth and above[-1:] in ((), (holder.parent_path,)):
                yield from self.with_contents(tuple(self.starts[holder.path].values()),
                                              (*above, holder.path))
            yield each

    def digest(self, mark: Any) -> str:
        text = ascii((mark, list(self.with_contents(mark))))
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def mark(self, value: Any, depth: int = 0) -> Any:
        if type(value) in ATOMS or value is GONE:
            return value if value == value else 'NaN'
        try:
            return self._mark_object(value, type(value), depth)
        except Exception:  # looking at an object must never break a job
            return self._mark_identity(value)

    def _mark_identity(self, value: Any) -> Other:
        return Other('name', self.name_of(value) or id(value))

    def _mark_object(self, value: Any, kind: Any, depth: int) -> Any:
        if issubclass(kind, Packed):
            return Other('table', value.edits)
        if kind is Structure:
            for part in value.parts if self._discovering else ():
                self._discover(part, False)
            return tuple(map(self._mark_identity, value.parts))
        if issubclass(kind, _SHOWN_WHOLE):
            return Other('text', repr(value))
        is_config = issubclass(kind, dict) and 'ConfigDict' in class_names(value)
        if depth < _DEEPEST and not is_config and (issubclass(kind, _CONTAINERS) or (
                self._model is not None and holds_items(value))):
            return self._mark_container(value, depth)
        opens = not (self._foreign(kind) or issubclass(
            kind, (torch.Tensor, *_CONTAINERS, *generators.KINDS)))
        self._discover(value, is_config or opens)
        if (has_values(value) if issubclass(kind, torch.Tensor) else
                kind is np.ndarray and not value.dtype.hasobject):
            return self._mark_array(value)
        if issubclass(kind, generators.KINDS) and generators.is_private(value):
            return Other('generator', digest(value))
        if self._model is not None and not self.is_given(value):
            if hasattr(kind, '__next__') and not issubclass(kind, io.IOBase):
                return Other('iterator', object())  # where it stands cannot be seen
            if is_declared(value):
                return self._mark_identity(value), digest(value.state_dict())
            if kind in attributes.PYTHON_ARRAYS:
                return self._mark_identity(value), zlib.crc32(value)
            if (opens or is_config) and not self._name_in_nest(value):
                return Other('nest', nests.fingerprint([value], self._name_in_nest))
        return self._mark_identity(value)

    def _mark_array(self, value: Any) -> Any:
        name = self._name_in_nest(value) if isinstance(value, torch.Tensor) else None
        if name:
            return Other('weight', name)
        size = bytes_in(value)
        read = value[::size // _SAMPLED_BYTES + 1] if (
            self._model is None and size > _SAMPLED_BYTES) else value
        if isinstance(value, torch.Tensor) and size > SMALL_BYTES and not value.is_sparse:
            total = self._remembered((id(value), value.data_ptr(), _version(value)),
                                     lambda: checksum(read))
        else:
            total = checksum(read)
        return Array(self.name_of(value), tuple(value.shape), str(value.dtype),
                     value.device.type if isinstance(value, torch.Tensor) else '', size, total)

    def _remembered(self, key: Any, read: Callable[[], Any]) -> Any:
        if key not in self.sums or self._model is None:  # a hook's edit of data must show at once
            self.sums[key] = read()
        return self.sums[key]

    def _mark_container(self, container: Any, depth: int) -> Any:
        self._discover(container, False)
        kind, is_dict = type(container), isinstance(container, dict)
        name = None if issubclass(kind, (tuple, frozenset)) else self.name_of(container)
        keys, items = (tuple(dict.keys(container)), tuple(dict.values(container))) if is_dict else (
            (), items_of(container))
        plain = ATOMS.issuperset(map(type, items))
        if plain and issubclass(kind, (set, frozenset)):
            items = tuple(sorted(items, key=repr))
        if self._model is None and not plain and len(items) > _SAMPLED_ITEMS:
            sample = items[::len(items) // _SAMPLED_ITEMS] + items[-1:]
            return name, len(items), Other('nest', nests.fingerprint(sample, self._name_in_nest))
        if len(items) > nests.LONG:
            return name, Other('nest', self._remembered(
                (id(container), len(items), id(items[-1])),
                lambda: nests.fingerprint(keys + items, self._name_in_nest)))
        marks = tuple(self.mark(item, depth + 1) for item in keys + items)
        by_key = keyed(container)
        if by_key is None:
            return name, kind.__name__, marks
        return Keyed(name, kind.__name__, keys, dict(zip(by_key, marks[len(keys):])))

    def _name_in_nest(self, value: Any) -> str | None:
        """Names what is followed elsewhere, or not at all."""
        kind, name = type(value), self.name_of(value)
        if issubclass(kind, torch.Tensor):
            behind = self.weight_behind(value) if has_values(value) else None
            return behind[0] if behind and not self.is_late(behind[0]) else None
        closed = self._foreign(kind) or issubclass(kind, torch.nn.Module)
        return name if name in self.holders or self.is_given(value) else (
            kind.__name__ if closed else None)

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
            self.add(Holder(name, value, holder))
        else:
            self._register(name, value)
