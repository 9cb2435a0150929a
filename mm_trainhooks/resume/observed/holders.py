"""An object whose attributes are observed."""
from __future__ import annotations

from typing import Any, Iterable, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from ...base import attributes, torch_internals
from ...base.patching import class_names

GONE: Any = ...  # the value of an attribute that is not there
# What a module has besides attributes. Their names are shown to users, and are no identifiers.
TRAINABLE, PARAMETERS, CALLBACKS = 'trainable parameters', 'set of parameters', 'torch hooks'
METHODS = 'methods'  # of a class
# Each is followed by a name. Buffers and parameters count here only if training has made them.
LAYER, _TENSOR, _BUFFER, _PARAMETER = 'layer ', 'tensor ', 'buffer ', 'parameter '
_TAG = 'tag '  # an attribute of a parameter
_NOT_STATE = ('__', '_mm_trainhooks', '_dynamo', '_abc_')


class Structure(NamedTuple):
    """Objects that can be compared by identity, and that only their maker can make again."""

    parts: tuple[Any, ...]


def _is_foreign(callback: Any) -> bool:
    return attributes.package_of(getattr(callback, 'func', callback)) not in (
        'torch', 'mm_trainhooks')


class Holder:
    """A module, a hook, the runner, a class of those, a config, or a plain object under them."""

    def __init__(self, path: str, instance: Any, parent: Holder | None = None,
                 in_model: bool = False, ignored: frozenset[str] = frozenset(),
                 only: Iterable[str] | None = None) -> None:
        self.path, self.instance, self.in_model = path, instance, in_model
        self.parent_path = parent and parent.path
        self.lineage: list[Holder] = [self, *(parent.lineage if parent else ())]
        self.kind = instance if issubclass(type(instance), type) else type(instance)
        self._only = None if only is None else set(only)
        self.is_module = only is None and issubclass(type(instance), torch.nn.Module)
        self.depth: int = 0 if parent is None or self.is_module else parent.depth + 1
        self._is_config = issubclass(type(instance), dict)
        self._ignored = ignored | torch_internals.MODULE_FIELDS if self.is_module else ignored
        # These two keep books of their own, which belong to the process.
        self._opaque = issubclass(self.kind, DistributedDataParallel) or (
            self.is_module and 'LazyModuleMixin' in class_names(instance))
        self._first_buffers = set(torch_internals.own_buffers(instance) if in_model else ())
        self._first_parameters = set(torch_internals.module_parts(instance)[1] if in_model else ())

    def label(self, name: str) -> str:
        """Returns the name as `forget` takes it."""
        return f'{self.kind.__name__}.{_bare(name)}'

    def spellings(self, name: str) -> set[str]:
        kinds = {base.__name__.lower() for base in self.kind.__mro__}
        return kinds | {f'{kind}.{_bare(name).lower()}' for kind in kinds}

    def fields(self) -> dict[str, Any]:
        try:
            return self._fields()
        except Exception:  # looking at an object must never break a job
            return {}

    def _fields(self) -> dict[str, Any]:
        instance = self.instance
        if self._is_config:
            return {name: value for name, value in dict.items(instance) if isinstance(name, str)}
        own = vars(instance) if instance is self.kind else attributes.fields_of(instance)
        fields = {} if self._opaque else {
            name: own[name] for name in own if name not in self._ignored and self.accepts(name)}
        if instance is self.kind:
            code = {name: fields.pop(name) for name, value in list(fields.items())
                    if callable(value) or hasattr(type(value), '__get__')
                    or hasattr(type(value), '__next__')}
            fields[METHODS] = Structure(tuple(code.values()))
        if self.is_module:
            children, parameters = torch_internals.module_parts(instance)
            fields.update({LAYER + name: child for name, child in children.items()})
            late = self.late_tensors()
            fields.update(late)
            fields[PARAMETERS] = Structure(tuple(each for name, each in parameters.items()
                                                 if _PARAMETER + name not in late))
            fields.update({f'{_TAG}{name}.{tag}': value for name, each in parameters.items()
                           for tag, value in getattr(each, '__dict__', {}).items()
                           if not tag.startswith(_NOT_STATE)})
            fields[CALLBACKS] = Structure(tuple(filter(_is_foreign,
                                                       torch_internals.callbacks_of(instance))))
            fields[TRAINABLE] = tuple(each is not None and each.requires_grad
                                      for each in parameters.values())
            for name, tensor in torch_internals.module_tensors(instance, not self.in_model).items():
                fields[_TENSOR + name] = tensor
        return fields

    def late_tensors(self) -> dict[str, Any]:
        """What training has added to the model's weights here, which a new launch lacks."""
        if not self.in_model:
            return {}
        parameters = torch_internals.module_parts(self.instance)[1]
        late = {_BUFFER + name: each for name, each in torch_internals.own_buffers(
            self.instance).items() if name not in self._first_buffers}
        # One that stands in for another, as after pruning, comes with code.
        intact = self._first_parameters <= parameters.keys()
        late.update({_PARAMETER + name: each if intact else Structure((each,))
                     for name, each in parameters.items() if name not in self._first_parameters})
        return late

    def accepts(self, name: str) -> bool:
        return name not in self._ignored and not name.startswith(_NOT_STATE) and (
            self._only is None or name in self._only)

    def put(self, name: str, value: Any) -> None:
        instance = self.instance
        if self._is_config:
            dict.__setitem__(instance, name, value)
            if value is GONE:
                dict.__delitem__(instance, name)
        elif name == TRAINABLE:
            for parameter, flag in zip(torch_internals.module_parts(instance)[1].values(), value):
                if parameter is not None:
                    parameter.requires_grad_(flag)
        elif name.startswith(LAYER):
            torch_internals.module_parts(instance)[0][_bare(name)] = value
            if value is GONE:
                delattr(instance, _bare(name))
        elif name.startswith((_BUFFER, _PARAMETER)):
            if value is not GONE:
                vars(instance).pop(_bare(name), None)  # often None until then
                (instance.register_buffer if name.startswith(_BUFFER)
                 else instance.register_parameter)(_bare(name), value)
        elif name.startswith(_TAG):
            owner, _, tag = _bare(name).partition('.')
            tags = getattr(torch_internals.module_parts(instance)[1].get(owner), '__dict__', {})
            tags[tag] = value
            if value is GONE:
                del tags[tag]
        elif name.startswith(_TENSOR):
            torch_internals.put_module_tensor(instance, _bare(name),
                                              None if value is GONE else value)
        elif value is not GONE:
            attributes.put_field(instance, name, value)
        elif name in self.fields():
            delattr(instance, name)


def _bare(name: str) -> str:
    prefixed = name.startswith((LAYER, _TENSOR, _BUFFER, _PARAMETER, _TAG))
    return name.partition(' ')[2] if prefixed else name
