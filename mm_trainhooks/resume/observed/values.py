"""Turns an attribute's value into plain data, and back.

A value that is not an atom is a tuple `(tag, name, ...)`. If the snapshot knows the object, `name`
is its name there, and it is refilled in place, so that all who hold it see the change. The name of
a new object begins with `+`, and lets two attributes share it again.

Nothing in a file names a function, or a class whose instances can be called.
"""
from __future__ import annotations

import array
import collections
import datetime
import enum
import queue
import types
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ...base import attributes, generators, torch_internals
from ...base.attributes import ATOMS
from ...base.contents import bytes_in, has_values
from ...base.known_classes import SCHEDULERS
from ...checkpoints.objects import holds_data, loaded_class
from . import nests
from .holders import GONE, Structure
from .snapshot import AttributeSnapshot, class_key, holds_items, is_declared, items_of

_BUILT_IN = {class_key(kind): kind for kind in (
    list, tuple, set, frozenset, dict, int, float, collections.deque, collections.OrderedDict,
    collections.Counter, collections.defaultdict, types.SimpleNamespace)}
_TIMES: dict[str, Any] = {
    kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}
_record_class: Any = collections.namedtuple
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


class UnsaveableError(Exception):
    """Its text says what stands in the way, as in `a lock`."""

    def __init__(self, text: str, value: Any = None) -> None:
        super().__init__(text)
        self.value = value


@dataclass
class Found:
    """What has gone into a node."""

    size: int = 0  # in bytes
    values: list[Any] = field(default_factory=list)  # numbers, text, paths and dates
    keys: list[Any] = field(default_factory=list)
    shapes: list[Any] = field(default_factory=list)  # of tensors and arrays


class MisfitError(Exception):
    """The saved value has no place in this launch."""


def _find_class(snapshot: AttributeSnapshot, key: str) -> Any:
    """Among those that are loaded. Nothing is imported."""
    module, _, name = key.partition(':')
    kind = _BUILT_IN.get(key) or snapshot.classes.get(key) or loaded_class(module, name)
    return kind if kind is not None and holds_data(kind) else None


def _plain_base(kind: type) -> Any:
    """The built-in class that makes instances, if they have no other compiled part."""
    if issubclass(kind, (collections.OrderedDict, collections.defaultdict)):
        return None
    return next((base for base in (object, dict, list) if kind.__new__ is base.__new__), None)


def _is_its_fields(kind: type) -> bool:
    """A scheduler is: what its constructor did to the optimizer is saved with that."""
    return not attributes.is_machinery(kind) or any(
        base.__name__ in SCHEDULERS for base in kind.__mro__)


def _layout(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Encoder:
    def __init__(self, snapshot: AttributeSnapshot) -> None:
        self.snapshot = snapshot
        self._new: dict[int, tuple[str, Any]] = {}
        self._open: set[int] = set()
        self.found = Found()

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or issubclass(kind, PurePath) or (
                issubclass(kind, np.generic) and value.dtype.kind in 'biufU'):
            self.found.size += len(value) if kind in (str, bytes) else 8
            self.found.values.append(value.item() if issubclass(kind, np.generic) else value)
            return value
        if value is GONE:
            return 'gone', None
        if kind is Structure:
            raise UnsaveableError('made of code', value)
        if id(value) in self._open:
            raise UnsaveableError('an object that refers to itself')
        self._open.add(id(value))
        try:
            return self._encode_object(value, kind, self.snapshot.name_of(value))
        finally:
            self._open.discard(id(value))

    def _encode_object(self, value: Any, kind: Any, known: str | None) -> Any:
        snapshot = self.snapshot
        name = known or self._new_name(value)
        if known in snapshot.holders or snapshot.is_given(value):
            return 'known', known
        if issubclass(kind, torch.Tensor) and has_values(value):
            return self._encode_tensor(value, name, known is not None)
        if kind is np.ndarray and value.dtype.kind in 'biufU':
            return 'array', name, self._noted(value)
        if holds_items(value) and (known or kind is np.ndarray):
            # A queue that training made may have a thread at its other end.
            items = list(map(self.encode, items_of(value)))
            return ('objects', name, value.shape, items) if kind is np.ndarray else (
                'queue', name, items)
        if kind is np.ndarray and not value.dtype.hasobject:
            return ('raw', name, value.shape, np.lib.format.dtype_to_descr(value.dtype),
                    self._noted(np.frombuffer(value.tobytes(), np.uint8)))
        if kind in attributes.PYTHON_ARRAYS:
            data = self._noted(np.frombuffer(bytes(value), np.uint8))
            return 'python_array', name, getattr(value, 'typecode', None), data
        if issubclass(kind, generators.KINDS) and generators.is_private(value):
            return ('generator', name, *generators.state_of(value))
        if issubclass(kind, (*_SEQUENCES, dict)):
            return self._encode_container(value, kind, name, known is not None)
        if kind is complex:
            return 'complex', None, value.real, value.imag
        if kind is datetime.timedelta:
            return 'duration', None, value.days, value.seconds, value.microseconds
        if kind in _TIMES.values() and type(getattr(value, 'tzinfo', None)) in (
                type(None), datetime.timezone):
            self.found.values.append(value)
            return 'time', None, kind.__name__, value.isoformat()
        if known and is_declared(value):
            return 'declared', name, self.encode(value.state_dict())
        if known and (not hasattr(kind, '__next__') or hasattr(kind, 'fileno')):
            return 'known', known
        if _find_class(snapshot, class_key(kind)) is kind:
            if issubclass(kind, enum.Enum) and value.name in kind.__members__:
                return 'enum', None, class_key(kind), value.name
            if kind is types.SimpleNamespace or (_plain_base(kind) and _is_its_fields(kind)):
                return 'object', name, class_key(kind), self._fields(value), []
        raise UnsaveableError(f'a {kind.__name__}', value)

    def _noted(self, values: Any) -> Any:
        self.found.size += bytes_in(values)
        self.found.shapes.append(tuple(values.shape))
        return values

    def _encode_items(self, items: list[Any]) -> Any:
        plain = len(items) > nests.LONG and not (
            isinstance(items[0], torch.Tensor) and self.snapshot.weight_behind(items[0]))
        stored = nests.columns(items) if plain else None
        if stored is None:
            return list(map(self.encode, items))
        size, samples = self.found.size, dict(zip(map(type, items), items))
        for item in samples.values():
            self.encode(item)  # only to find what they hold
        self.found.size = size + (self.found.size - size) * len(items) // len(samples)
        self.found.keys += items if stored[0] == 'texts' else []
        return {'columns': stored}

    def _new_name(self, value: Any) -> str:
        return self._new.setdefault(id(value), (f'+{len(self._new)}', value))[0]

    def _fields(self, value: Any) -> dict[str, Any]:
        return {name: self.encode(item) for name, item in attributes.fields_of(value).items()}

    def _encode_tensor(self, tensor: torch.Tensor, name: str, known: bool) -> Any:
        behind, late = self.snapshot.weight_behind(tensor), []
        if behind is not None:
            key, weight = behind
            if tensor is weight and self.snapshot.is_late(key):
                late = [key]
                name = self._new_name(tensor)
            elif known:
                return 'known', name
            elif not self.snapshot.is_late(key) and _layout(tensor) == _layout(weight):
                return 'weight', None, key, tensor is weight
        if self._noted(tensor).is_sparse:
            sparse = tensor.detach().coalesce()
            return 'sparse', None, sparse.indices(), sparse.values(), tuple(tensor.shape)
        if tensor.layout != torch.strided:
            raise UnsaveableError(f'a tensor with the layout {tensor.layout}')
        # A copy of a slice, or torch.save would write all that it is cut from.
        values = tensor.detach().clone() if torch_internals.is_view(tensor) else tensor.detach()
        return ('tensor', name, values, tensor.requires_grad and tensor.is_leaf,
                isinstance(tensor, torch.nn.Parameter), *late)

    def _encode_container(self, value: Any, kind: Any, name: str, known: bool) -> Any:
        if issubclass(kind, dict):
            count = len(self.found.values)
            keys = self._encode_items(list(value))
            self.found.keys += self.found.values[count:]
            del self.found.values[count:]
            encoded = {'keys': keys, 'values': self._encode_items(list(value.values()))}
        else:
            encoded = self._encode_items(list(value))
        if issubclass(kind, tuple) and hasattr(kind, '_fields'):
            return 'record', None, class_key(kind), encoded, list(kind._fields)
        if known and not issubclass(kind, (tuple, frozenset)):
            return 'contents', name, issubclass(kind, dict), encoded
        if class_key(kind) in _BUILT_IN:
            factory = getattr(value, 'default_factory', None)
            if factory is not None and factory not in _BUILT_IN.values():
                raise UnsaveableError('a defaultdict with a factory of its own')
            return ('container', name if not known else None, class_key(kind), encoded,
                    class_key(factory) if factory else getattr(value, 'maxlen', None))
        if _find_class(self.snapshot, class_key(kind)) is kind and _plain_base(kind):
            return 'object', name, class_key(kind), self._fields(value), encoded
        raise UnsaveableError(f'a {kind.__name__}', value)


class Decoder:
    """With `rehearse`, it raises MisfitError where it would, and changes no known object."""

    def __init__(self, snapshot: AttributeSnapshot, rehearse: bool = False) -> None:
        self.snapshot = snapshot
        self.rehearse = rehearse
        self._new: dict[str, Any] = {}
        self._weights: dict[str, torch.Tensor] | None = None

    def decode(self, node: Any) -> Any:
        if type(node) is not tuple:
            return node
        tag, name, *details = node
        if name in self._new:
            return self._new[name]
        live = None
        if name is not None and not name.startswith('+'):
            live = self.snapshot.find(name)
            if live is None and tag not in ('tensor', 'array', 'raw', 'objects', 'python_array'):
                raise MisfitError(f'this launch has no {name}')
        value = getattr(self, f'_decode_{tag}')(live, *details)
        if name is not None:
            self._new[name] = value
        return value

    def _class(self, key: str) -> Any:
        kind = _find_class(self.snapshot, key)
        if kind is None:
            raise MisfitError(f'the class {key} is not loaded')
        return kind

    def _decode_gone(self, live: None) -> Any:
        return GONE

    def _decode_known(self, live: Any) -> Any:
        return live

    def _decode_complex(self, live: None, real: float, imaginary: float) -> Any:
        return complex(real, imaginary)

    def _decode_duration(self, live: None, *parts: int) -> Any:
        return datetime.timedelta(*parts)

    def _decode_time(self, live: None, kind: str, text: str) -> Any:
        return _TIMES[kind].fromisoformat(text)

    def _decode_enum(self, live: None, key: str, member: str) -> Any:
        members = getattr(self._class(key), '__members__', {})
        if member not in members:
            raise MisfitError(f'{key} has no member {member}')
        return members[member]

    def _weight(self, key: str) -> Any:
        self._weights = self._weights or self.snapshot.model_tensors()
        return self._weights.get(key)

    def _decode_weight(self, live: None, key: str, itself: bool) -> Any:
        if self._weight(key) is None:
            raise MisfitError(f'the model has no {key}')
        return self._weight(key) if itself else self._weight(key).data

    def _decode_tensor(self, live: Any, saved: Any, trainable: bool, parameter: bool,
                       key: str | None = None) -> Any:
        if key and getattr(self._weight(key), 'shape', None) == saved.shape:
            live = self._weight(key)  # a switch has made it again, and an optimizer may hold it
        if live is None:
            return torch.nn.Parameter(saved, trainable) if parameter else (
                saved.requires_grad_(trainable))
        if not isinstance(live, torch.Tensor) or (live.shape != saved.shape and live.numel()):
            raise MisfitError(f'it was saved with the shape {tuple(saved.shape)}')
        if not self.rehearse:
            if live.shape == saved.shape and live.dtype == saved.dtype and live.is_contiguous():
                live.data.copy_(saved)
            else:
                live.data = saved
        return live

    def _decode_sparse(self, live: None, indices: Any, values: Any, shape: Any) -> Any:
        return torch.sparse_coo_tensor(indices, values, shape).coalesce()

    def _decode_array(self, live: Any, saved: np.ndarray) -> Any:
        if live is None:
            return saved
        if not isinstance(live, np.ndarray) or live.shape != saved.shape:
            raise MisfitError(f'it was saved with the shape {saved.shape}')
        if not self.rehearse and live.flags.writeable:
            live[...] = saved
        return live

    def _decode_raw(self, live: Any, shape: Any, layout: Any, data: np.ndarray) -> Any:
        # frombuffer refuses a type that holds pointers.
        values = np.frombuffer(data.tobytes(), np.lib.format.descr_to_dtype(layout))
        return self._decode_array(live, values.reshape(shape).copy())

    def _decode_objects(self, live: Any, shape: Any, nodes: list[Any]) -> Any:
        values = np.empty(len(nodes), object)
        for index, item in enumerate(self._items(nodes, False)):
            values[index] = item
        return self._decode_array(live, values.reshape(shape))

    def _decode_python_array(self, live: Any, typecode: str | None, data: np.ndarray) -> Any:
        content = data.tobytes()
        values: Any = array.array(typecode, content) if typecode else bytearray(content)
        if live is None:
            return values
        if type(live) is not type(values) or getattr(live, 'typecode', None) != typecode:
            raise MisfitError('it is no longer the same kind of array')
        if not self.rehearse:
            live[:] = values
        return live

    def _decode_queue(self, live: Any, nodes: list[Any]) -> Any:
        items = self._items(nodes, False)
        if not isinstance(live, queue.Queue):
            raise MisfitError('it is no longer a queue')
        if not self.rehearse:
            with live.mutex:
                live.unfinished_tasks += len(items) - len(live.queue)
                live.queue.clear()
                live.queue.extend(items)
                live.not_empty.notify_all()
        return live

    def _decode_generator(self, live: Any, kind: str, state: Any) -> Any:
        if live is not None and (not isinstance(live, generators.KINDS)
                                 or generators.state_of(live)[0] != kind):
            raise MisfitError('it is no longer the same kind of generator')
        return live if self.rehearse else generators.with_state(kind, state, live)

    def _decode_declared(self, live: Any, state: Any) -> Any:
        state = self.decode(state)
        if not is_declared(live):
            raise MisfitError('it no longer has a state_dict')
        if not self.rehearse:
            live.load_state_dict(state)
        return live

    def _items(self, nodes: Any, paired: bool) -> list[Any]:
        if isinstance(nodes, dict):
            return nests.rows(nodes['columns']) if 'columns' in nodes else list(zip(
                self._items(nodes['keys'], False), self._items(nodes['values'], False)))
        items = list(map(self.decode, nodes))
        return list(zip(items[::2], items[1::2])) if paired else items  # pairs: format 2

    def _decode_contents(self, live: Any, paired: bool, nodes: list[Any]) -> Any:
        items = self._items(nodes, paired)
        if not issubclass(type(live), dict if paired else (list, set, collections.deque)):
            raise MisfitError('it is no longer the same kind of container')
        if not self.rehearse:
            live.clear()
            if paired:
                for key, item in items:
                    live[key] = item
            else:
                (live.update if isinstance(live, set) else live.extend)(items)
        return live

    def _decode_container(self, live: None, key: str, nodes: list[Any], detail: Any) -> Any:
        kind: Any = _BUILT_IN[key]
        items: Any = self._items(nodes, issubclass(kind, dict))
        if kind is collections.defaultdict:
            return kind(_BUILT_IN.get(detail), items)
        if kind is collections.deque:
            return kind(items, detail)
        return kind(dict(items) if issubclass(kind, dict) else items)

    def _decode_record(self, live: None, key: str, nodes: list[Any], fields: list[str]) -> Any:
        kind = _find_class(self.snapshot, key)
        if getattr(kind, '_fields', None) != tuple(fields):  # it was defined inside a function
            kind = _record_class('Record', fields, rename=True)
        return tuple.__new__(kind, self._items(nodes, False))

    def _decode_object(self, live: None, key: str, fields: dict[str, Any], nodes: list[Any]) -> Any:
        kind = self._class(key)
        base = kind if kind is types.SimpleNamespace else _plain_base(kind)
        if base is None or not _is_its_fields(kind):
            raise MisfitError(f'{key} holds no plain data')
        instance = base.__new__(kind)
        if base in (dict, list):
            base.__init__(instance, self._items(nodes, base is dict))
        for name, node in fields.items():
            attributes.put_field(instance, name, self.decode(node))
        return instance
