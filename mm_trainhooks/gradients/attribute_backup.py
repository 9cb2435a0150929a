"""Undoes what a step did to the plain attributes of a model's modules."""
from __future__ import annotations

import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from typing import Any, Iterator

import numpy as np
import torch

from ..base.attributes import is_machinery, is_the_stacks, loads_data, package_of
from ..base.contents import has_values
from ..base.torch_internals import MODULE_FIELDS

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque)
_ABSENT = object()
# These limits keep a step cheap. What lies beyond them is put back only if it was replaced whole.
_DEEPEST = 3
_MOST_ITEMS = 4096
_MOST_ARRAYS = 32  # in one container
_MOST_VALUES = 1 << 20  # in one tensor or array


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return (not value.requires_grad and value.layout == torch.strided and has_values(value)
                and value.is_floating_point() and value.numel() <= _MOST_VALUES)
    return (type(value) is np.ndarray and value.dtype.kind == 'f' and value.size <= _MOST_VALUES
            and value.flags.writeable)


def _is_counter(value: Any) -> bool:
    return type(value) is int or (isinstance(value, torch.Tensor) and value.numel() == 1
                                  and value.dtype in (torch.int32, torch.int64))


def _is_alike(container: Any, saved: Any) -> bool:
    """Whether they have as many items, and None in the same places. Counters are left out."""
    def form(items: Any) -> list[bool]:
        return [each is None for each in _items(items) if not _is_counter(each)]

    return form(container) == form(saved)


def _inner(value: Any) -> Any:
    """Returns the container that `value` is, or the attributes of a helper object, or None."""
    kind: Any = type(value)
    if kind in _CONTAINERS:
        return value if len(value) <= _MOST_ITEMS else None
    if (not kind.__dictoffset__ or isinstance(value, (torch.nn.Module, torch.Tensor, dict))
            or is_machinery(kind) or loads_data(kind) or is_the_stacks(kind)):
        return None
    return vars(value)


def _put_back(container: Any, saved: Any, is_module: bool, counters_go_on: bool) -> None:
    if not isinstance(container, dict):
        container.clear()
        container.extend(saved)
        return
    kept = {name for name, value in container.items() if (counters_go_on and _is_counter(value))
            or (is_module and (name in MODULE_FIELDS or callable(value)))}  # someone's patch
    for name in container.keys() - saved.keys() - kept:
        del container[name]
    # A name that has left a module's attributes may be one of its layers now.
    container.update({name: value for name, value in saved.items()
                      if name not in kept and (name in container or not is_module)})


class _Attributes:
    """The attributes of one module, with the containers and helper objects below them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._fields = vars(module)
        self._walk()

    def _walk(self) -> None:
        self.containers: list[Any] = [self._fields]
        self.arrays: list[Any] = []
        level, seen = [[value for name, value in self._fields.items()
                        if name not in MODULE_FIELDS]], {id(self._fields)}
        for depth in range(_DEEPEST + 1):
            found = []
            for values in level:
                arrays = list(filter(_is_array, values))
                self.arrays += arrays if len(arrays) <= _MOST_ARRAYS else []
                for inner in map(_inner, values) if depth < _DEEPEST else ():
                    if inner is not None and id(inner) not in seen:
                        seen.add(id(inner))
                        found.append(inner)
            self.containers += found
            level = list(map(_items, found))
        self.copies = list(map(_copy, self.containers))
        self._views = list(map(_items, self.containers))
        self._values = list(itertools.chain.from_iterable(self._views))

    def refresh(self, copies_edited: bool) -> None:
        """Most modules never change, and comparing identities is far cheaper than a walk."""
        if not _same(list(itertools.chain.from_iterable(self._views)), self._values):
            self._walk()
        elif copies_edited:
            self.copies = list(map(_copy, self.containers))

    def restore(self) -> None:
        """Counters go on, as the schedule does, or what failed at one count would fail for ever.

        But if the step has made or resized something, a counter may stand for that.
        """
        pairs = list(zip(self.containers, self.copies))
        alike = all(_is_alike(container, saved) for container, saved in pairs)
        for container, saved in pairs:
            _put_back(container, saved, container is self._fields, alike)


class AttributeBackup:
    """A running mean in a plain attribute keeps a NaN for ever, just as one in a buffer does."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = [_Attributes(module) for module in model.modules()
                         if package_of(type(module)) != 'torch' and not is_the_stacks(type(module))]
        self._arrays: list[tuple[Any, Any]] = []  # each with a copy of its values
        self._after: list[Any] | None = None  # copies from the end of a step that accumulated

    def _slots(self) -> Iterator[tuple[Any, list[Any], int]]:
        for module in self._modules:
            for number, container in enumerate(module.containers):
                yield container, module.copies, number

    def save(self) -> None:
        edited, self._arrays, self._after = self._after is not None, [], None
        for module in self._modules:
            module.refresh(edited)
            for array in module.arrays:
                self._arrays.append(
                    (array, array.clone() if isinstance(array, torch.Tensor) else array.copy()))

    def pause(self) -> None:
        """A step has only accumulated. What hooks change before the next one is not its doing."""
        self._after = [_copy(container) for container, _, _ in self._slots()]

    def go_on(self) -> None:
        """The next step of the accumulation begins."""
        if self._after is None:  # nothing has been trained in it yet
            self.save()
            return
        for (container, copies, number), after in zip(self._slots(), self._after):
            if isinstance(container, dict):
                copies[number] = {
                    **{key: value for key, value in copies[number].items()
                       if key in container or key not in after},
                    **{key: value for key, value in container.items()
                       if after.get(key, _ABSENT) is not value}}
            elif not _same(container, after):
                copies[number] = list(container)
        self.pause()

    def restore(self) -> None:
        for module in self._modules:
            module.restore()
        for array, before in self._arrays:
            if array.shape != before.shape:
                continue
            if not isinstance(array, torch.Tensor):
                array[...] = before
            elif not torch.equal(array, before):
                array.data.copy_(before)
