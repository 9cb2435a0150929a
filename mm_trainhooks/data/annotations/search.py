"""Finds the large tables that datasets lead to, and every name that each is held under."""
from __future__ import annotations

import itertools
import re
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, Iterable, Iterator

import numpy as np

from ...base import known_classes as known
from ...base.patching import class_names
from .packing import records_of
from .pickling import UnpackableError, encode
from .tables import Packed

LEAST_RECORDS = 256
_LEAST_BYTES = 1 << 20
_SAMPLE = 16
_HEAVY_BYTES = 128 << 10
_LARGEST_RECORD = 256 << 10  # each read unpickles a whole one
_MOST_IN_COMMON = 4 << 10  # bytes that records share, and of which each would get a copy
_TABLES = (list, dict, defaultdict, OrderedDict)
_LEAVES = (str, bytes, int, float, type(None), np.generic, type, ModuleType, FunctionType,
           MethodType, Packed)
# These lead everywhere, and hold no annotations.
_MACHINERY = {'Module', 'Optimizer', 'DataLoader', 'Logger', 'Registry', 'Runner', 'BaseRunner',
              'Hook', 'MessageHub', 'Config', 'Dispatcher'}
# Metainfo goes into checkpoints and logs. A resume replaces the indices that a dataset has drawn.
_NOT_ANNOTATIONS = {'_metainfo', 'metainfo', 'METAINFO', 'CLASSES', 'PALETTE',
                    known.DRAWN_WHEN_BUILT}


@dataclass
class Found:
    name: str
    table: Any
    holders: list[tuple[Any, Any]] = field(default_factory=list)  # a container, and a key of it
    problem: str | None = None  # why it has to stay as it is
    names: list[str] = field(default_factory=list)  # one for each holder

    def is_named_by(self, text: str) -> bool:
        """Whether `text` is a name of the table or of what holds it, or the end of such a name."""
        return any(_words(text) in _words(name) for name in self.names)

    def replace_with(self, replacement: Any) -> None:
        for holder, key in self.holders:
            # Not the holder's own method, which in a config would convert the value.
            (dict if isinstance(holder, dict) else list).__setitem__(holder, key, replacement)


def _words(name: str) -> str:
    return '.'.join(['', *re.findall(r"""[^.\[\]'"\s]+""", name.lower()), ''])


def some_records(table: Any) -> list[Any]:
    return list(itertools.islice(records_of(table), 0, None, len(table) // _SAMPLE or 1))


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return (value.dtype == np.uint8 and value.ndim == 1 and value.size >= _LEAST_BYTES
                and value.flags.c_contiguous and value.flags.owndata)
    return type(value) in _TABLES and len(value) >= LEAST_RECORDS


def _is_heavy(value: Any) -> bool:
    """A short list of big records. Their strings lie among other tables', and pin that memory."""
    if (type(value) is not list or len(value) < _SAMPLE or type(value[0]) is not dict
            or any(map(_is_large, value[0].values()))):
        return False
    try:
        return len(encode(value[0])) * len(value) >= _HEAVY_BYTES
    except UnpackableError:
        return False


def _is_packed_whole(found: Found) -> bool:
    """Judged by a few records. Otherwise it may be a table of tables, or of datasets."""
    table = found.table
    if isinstance(table, np.ndarray):
        return True
    sample = some_records(table)
    try:
        apart, together = sum(len(encode(each)) for each in sample), len(encode(sample))
    except UnpackableError as error:
        found.problem = str(error)
        return False
    if apart > _LARGEST_RECORD * len(sample) and _is_large(sample[0]):
        return False
    if apart - together > _MOST_IN_COMMON * len(sample):
        found.problem = 'has records that share large objects'
    elif apart > _LARGEST_RECORD * len(sample):
        found.problem = 'has records too large to unpack at each read'
    return found.problem is None


def _inside(value: Any, name: str) -> Iterator[tuple[Any, Any, Any, str]]:
    """(container, key, item, name) of what `value` holds, less what leads nowhere."""
    kind = type(value)
    if issubclass(kind, (list, tuple, dict)):
        for key, item in dict.items(value) if issubclass(kind, dict) else enumerate(value):
            if not issubclass(type(item), _LEAVES):
                yield value, key, item, f'{name}[{key!r}]'
    elif not class_names(value) & _MACHINERY:
        fields = getattr(value, '__dict__', None)
        for key, item in fields.items() if type(fields) is dict else ():
            if not issubclass(type(item), _LEAVES) and key not in _NOT_ANNOTATIONS:
                yield fields, key, item, f'{name}.{key}'


def find(datasets: Iterable[Any]) -> list[Found]:
    """Breadth first, so that each table goes by its shortest name."""
    queue = deque((dataset, type(dataset).__name__) for dataset in datasets)
    seen = {id(dataset) for dataset, _ in queue}
    tables: dict[int, Found] = {}
    while queue:
        for holder, key, value, name in _inside(*queue.popleft()):
            if id(value) not in seen:
                seen.add(id(value))
                found = Found(name, value) if _is_large(value) or _is_heavy(value) else None
                whole = found is not None and _is_packed_whole(found)
                if found is not None and (whole or found.problem):
                    tables[id(value)] = found
                if not whole:
                    queue.append((value, name))
            if id(value) in tables:
                tables[id(value)].holders.append((holder, key))
                tables[id(value)].names.append(name)
                if isinstance(holder, tuple):
                    tables[id(value)].problem = 'is held by a tuple'
    return list(tables.values())
