"""Names the files of a sample, and the transform in which it failed to load."""
from __future__ import annotations

import contextlib
import numbers
import os
import traceback
from typing import Any, Iterator, Mapping

from ..base.contents import leaves
from .pipelines import transforms

_NESTED_INDEX = ('idx', 'index', 'sample_idx')  # in an index that is a dict or a tuple


def _locals(error: BaseException | None) -> list[dict[str, Any]]:
    """Yields the locals of the frames that `error` passed through, from where it was raised."""
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    return [frame.f_locals for frame, _ in frames][::-1]


def _paths_in(value: Any) -> list[str]:
    return [leaf for key, leaf in leaves(value) if isinstance(leaf, str)
            and key.rstrip('[]0123456789').endswith(('path', 'paths', 'filename', 'file_name'))]


def _records(dataset: Any, index: Any, error: BaseException | None) -> Iterator[Any]:
    """What may list the sample's files, the surest first. Wrappers renumber their samples."""
    for names in _locals(error):
        if isinstance(names.get('results'), Mapping):  # what OpenMMLab's transforms are given
            yield names['results']
    if isinstance(index, Mapping):
        inner = [index[key] for key in _NESTED_INDEX if key in index]
    else:
        inner = list(index[:1]) if isinstance(index, (tuple, list)) else []
    for key in (index, *(each for each in inner if isinstance(each, numbers.Integral))):
        record = None
        with contextlib.suppress(Exception):  # this may be the very call that fails
            record = dataset.get_data_info(key)
        yield record


def files_of(dataset: Any, index: Any, error: BaseException | None = None) -> list[str]:
    """With the `error` of loading it, only the one that was being read, where that can be told."""
    if isinstance(error, OSError) and isinstance(error.filename, (str, bytes, os.PathLike)):
        return [os.fsdecode(error.filename)]
    paths = list(dict.fromkeys(next(filter(None, map(_paths_in, _records(dataset, index, error))),
                                    ())))
    held = (os.fspath(value) for names in _locals(error) for value in names.values()
            if isinstance(value, (str, os.PathLike)))
    read = next((path for path in held if (path.endswith(tuple(filter(None, paths))) if paths
                                           else os.path.isfile(path))), None)
    return paths if read is None else [read]


def transform_of(dataset: Any, error: BaseException) -> str | None:
    # By class, since a timer or a cache may have put a watcher around the transform itself.
    kinds = {transform.__class__ for transform in transforms(dataset)}
    owners = (names.get('self').__class__ for names in _locals(error))
    return next((kind.__name__ for kind in owners if kind in kinds and kind.__name__ != 'Compose'),
                None)
