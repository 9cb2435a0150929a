"""The only package that imports OpenMMLab: one adapter for each stack."""
from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path
from typing import Any

_NO_STACK = ('mm_trainhooks needs an OpenMMLab stack, and this environment has none. Install '
             'MMEngine (pip install mmengine), or MMCV 1.x (mmcv-full) for an older project.')


def has_engine() -> bool:
    return importlib.util.find_spec('mmengine') is not None


def has_legacy() -> bool:
    """Without importing MMCV, which is slow, and in version 2 has no runner."""
    spec = importlib.util.find_spec('mmcv')
    folders = (spec.submodule_search_locations or ()) if spec else ()
    return any((Path(folder) / 'runner' / '__init__.py').exists() for folder in folders)


def register_all() -> dict[str, Any]:
    """Registers with each installed stack, and returns the names of the newer one."""
    names = [name for name, present in (('legacy', has_legacy()), ('engine', has_engine()))
             if present]
    if not names:
        raise ImportError(_NO_STACK)
    return [importlib.import_module(f'{__name__}.{name}').PUBLIC for name in names][-1]
