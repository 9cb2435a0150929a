"""An unpickler that builds tensors, arrays and containers, and calls nothing else.

`weights_only` cannot do this job: old torch lacks it, and stock MMEngine checkpoints need
`getattr`, which is safe only for a few named pairs.
"""
from __future__ import annotations

import collections
import pathlib
import pickle
import types
from typing import Any, BinaryIO

import numpy as np
import torch

_TORCH_BUILDERS = {'_rebuild_tensor', '_rebuild_tensor_v2', '_rebuild_tensor_v3',
                   '_rebuild_parameter', '_rebuild_qtensor', '_rebuild_sparse_tensor'}


class RefusedGlobalError(pickle.UnpicklingError):
    """The pickle names something that is not on the allow-list."""


def _dtype(*args: Any) -> np.dtype:
    dtype = np.dtype(*args)
    if dtype.kind not in 'biufcUS':  # an array of objects is an array of raw pointers
        raise RefusedGlobalError(f'numpy.dtype({dtype})')
    return dtype


def _encode(text: str, encoding: str) -> bytes:
    if encoding != 'latin1':  # any other name makes Python import a codec
        raise RefusedGlobalError(f'_codecs.encode(..., {encoding!r})')
    return text.encode('latin-1')


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


_COMMON: dict[str, Any] = {
    **{f'builtins.{kind.__name__}': kind
       for kind in (set, frozenset, slice, range, complex, int, float, list, dict, tuple)},
    'builtins.xrange': range,
    'builtins.long': int,
    'builtins.bytes': lambda: b'',
    **{f'collections.{kind.__name__}': kind for kind in (
        collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque)},
    '_codecs.encode': _encode,
    'numpy.dtype': _dtype,
    'numpy.ndarray': None,  # only ever an argument of _reconstruct
    'numpy.core.multiarray._reconstruct': lambda *_: np.empty(0),
    'numpy.core.multiarray.scalar': _scalar,
    **{f'{module}.{name}': pathlib.Path for module in ('pathlib', 'pathlib._local')
       for name in ('PosixPath', 'PurePosixPath')},
    # torch.compile tags tensors with attributes, which are of no use to another process.
    'torch.Tensor': None,
    'torch._tensor._rebuild_from_type_v2': lambda build, kind, arguments, tags: build(*arguments),
    'torch._utils._rebuild_parameter_with_state':
        lambda data, trainable, hooks, tags: torch.nn.Parameter(data, trainable),
    'torch.Size': torch.Size,
    'torch.device': torch.device,
}


def restricted_pickle(extra: dict[str, Any]) -> Any:
    """A `pickle_module` for `torch.load`. `extra` maps more dotted names to what they stand for."""
    allowed = {**_COMMON, **extra}
    # Whatever the user has already declared safe to torch.
    for entry in getattr(torch.serialization, 'get_safe_globals', list)():
        kind, name = entry if isinstance(entry, tuple) else (entry, None)
        allowed.setdefault(name or f'{kind.__module__}.{kind.__qualname__}', kind)

    def safe_getattr(owner: Any, attribute: str) -> Any:
        name = f'{getattr(owner, "__module__", "")}.{getattr(owner, "__name__", "")}.{attribute}'
        if name not in extra:
            raise RefusedGlobalError(f'getattr of {name}')
        return extra[name]

    allowed['builtins.getattr'] = safe_getattr

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = module.replace('__builtin__', 'builtins').replace('numpy._core', 'numpy.core')
            if f'{module}.{name}' in allowed:
                return allowed[f'{module}.{name}']
            if module == 'torch._utils' and name in _TORCH_BUILDERS:
                return super().find_class(module, name)
            if module == 'torch':
                found = vars(torch).get(name)
                if isinstance(found, (torch.dtype, torch.qscheme)) or (
                        isinstance(found, type) and name.endswith('Storage')):
                    return found
            raise RefusedGlobalError(f'{module}.{name}')

    def load(file: BinaryIO, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    return types.SimpleNamespace(__name__='restricted_pickle', Unpickler=Unpickler, load=load)


class _Inert(dict):
    """Takes the place of any object, and of any call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...
    def __hash__(self) -> int:  # type: ignore[override]
        return 0

    def __call__(self, *args: Any) -> _Inert:
        return self

    def append(self, item: Any) -> None: ...
    def extend(self, items: Any) -> None: ...


class SkimmingUnpickler(pickle.Unpickler):
    """Gives the plain values of any pickle; it imports nothing and reads no tensor."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, key: Any) -> None:
        return None
