"""The only package that imports OpenMMLab: one adapter for each stack."""
from __future__ import annotations

import importlib
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

from ..launching import VARIABLE
from ..launching.startup.sitecustomize import watch_imported
from ..run import UnsupportedError

NO_STACK = ('mm_trainhooks needs an OpenMMLab stack, and this environment has none. Install '
            'MMEngine (pip install mmengine), or MMCV 1.x (mmcv-full) for an older project.')


def has_engine() -> bool:
    return importlib.util.find_spec('mmengine') is not None


def has_legacy() -> bool:
    """Tells without importing MMCV, which is slow. Version 2 has no runner."""
    spec = importlib.util.find_spec('mmcv')
    folders = (spec.submodule_search_locations or ()) if spec else ()
    return any((Path(folder) / 'runner' / '__init__.py').exists() for folder in folders)


def register_all() -> dict[str, Any]:
    """Registers with each installed stack, and returns the names of the newer one."""
    public = None
    if has_legacy():
        try:
            public = importlib.import_module(f'{__name__}.legacy').PUBLIC
        except UnsupportedError as refusal:
            if not has_engine():
                raise
            logging.getLogger('mm_trainhooks').warning('%s', refusal)
    if has_engine():
        public = importlib.import_module(f'{__name__}.engine').PUBLIC
    if public is None:
        raise ImportError(NO_STACK)
    if VARIABLE in os.environ:  # a container's own PYTHONPATH hides the folder of `run`
        watch_imported()
    return public
