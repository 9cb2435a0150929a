"""Tells whether a dataset lists its samples as it did in an earlier launch. It loads no sample.

It looks at each attribute that has one row for each sample, such as `data_list` or `data_infos`.
"""
from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
import pickle
import sys
from collections import defaultdict
from typing import Any, Callable, Dict, Iterator, List, Mapping

import numpy as np
import torch

from ..base import known_classes as known
from ..base.contents import checksum, digest
from .pipelines import nested_datasets

# For each table, a digest of its rows in order. An array also has one of its values in any order.
Fingerprint = Dict[str, List[str]]
_ROWS_READ = 128
_MOST_FIELDS, _DEEPEST = 64, 3
_LONGEST_ARRAY = 1 << 22


def fingerprint(dataset: Any) -> Fingerprint:
    found = {}
    for number, part in enumerate(nested_datasets(dataset)):
        # A dataset is the user's code. One that cannot be read in this way just has no fingerprint.
        with contextlib.suppress(Exception):
            for name, digests in _tables(part, len(part)):
                found[f'{number}:{type(part).__name__}{name}'] = digests
    return found


def reordered(old: Fingerprint, new: Fingerprint) -> list[str]:
    """An array counts only if it has the same values, because it may be an empty cache."""
    return list(dict.fromkeys(name.partition(':')[2] for name in old if name in new
                              and old[name][0] != new[name][0] and old[name][1:] == new[name][1:]))


def _tables(part: Any, length: int) -> Iterator[tuple[str, list[str]]]:
    fields = getattr(part, '__dict__', {})
    if np.shape(fields.get('data_address', 0)) == (length,):  # MMEngine's serialized `data_list`
        ends = fields['data_address']
        yield '.data_list', _of_rows(length, lambda row: pickle.loads(
            fields['data_bytes'][ends[row - 1] if row else 0:ends[row]].tobytes()))
    for name, table in [('', part), *((f'.{name}', value) for name, value in fields.items()
                                      if name not in (known.DRAWN_WHEN_BUILT, 'data_address'))]:
        table = _as_array(table)
        if type(table) is np.ndarray and table.dtype.kind in 'biuf':
            if table.size and table.shape[:1] == (length,) and length <= _LONGEST_ARRAY:
                column = table[(slice(None), *(size // 2 for size in table.shape[1:]))]
                yield name, [str(checksum(column)), str(checksum(np.sort(column)))]
        elif _is_read_by_index(table, length):
            yield name, _of_rows(length, table.__getitem__)
        elif _is_pandas_table(table) and len(table) == length:
            yield name, _of_rows(length, functools.partial(_pandas_row, table))


def _is_read_by_index(table: Any, length: int) -> bool:
    if type(table) is dict:  # in a dict by name, the order of the keys may mean nothing
        return len(table) == length and all(row in table for row in range(length))
    # Not a subclass of list, whose `__getitem__` may load a sample.
    return (table.__class__ in (list, tuple) or (type(table) is np.ndarray and table.ndim > 0)
            ) and len(table) == length


def _is_pandas_table(value: Any) -> bool:
    pandas = sys.modules.get('pandas')
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def _pandas_row(table: Any, row: int) -> Any:
    return table.iloc[row] if table.ndim == 1 else table.iloc[row].to_dict()


def _as_array(value: Any) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # it is on a device, or numpy lacks its type
        return value.numpy() if type(value) is torch.Tensor else value
    return None


def _of_rows(length: int, row: Callable[[int], Any]) -> list[str]:
    columns: dict[str, list[str]] = defaultdict(list)
    for number in range(0, length, -(-length // _ROWS_READ) or 1):
        for key, text in _identity(row(number)):
            columns[key].append(text)
    for texts in columns.values():  # without the folder that they share, since data gets moved
        folder = os.path.commonprefix(texts).rfind('/') + 1
        texts[:] = [text[folder:] for text in texts]
    return [digest(repr(sorted(columns.items())))]


def _identity(record: Any) -> list[tuple[str, str]]:
    """Returns its outermost names and numbers. Deeper lists may be in any order without harm."""
    level = [('', record)]
    for _ in range(_DEEPEST + 1):
        plain = [(key, str(value)) for key, value in level
                 if isinstance(value, (str, bytes, numbers.Real, os.PathLike))]
        if plain:
            return plain
        level = list(itertools.islice(((f'{key}.{name}', item) for key, value in level
                                       for name, item in _fields(value)), _MOST_FIELDS))
    return []


def _fields(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return list(enumerate(value[:_MOST_FIELDS]))
    fields = value if isinstance(value, Mapping) else getattr(value, '__dict__', {})
    return [(key, fields[key]) for key in sorted(key for key in fields if isinstance(key, str))]
