"""Stop an OpenMMLab job anywhere, run the same command, get the same weights.

Importing the package registers its hooks, samplers, runners and loops. Each is also an attribute
here: MMEngine's class, or the MMCV 1.x class where only that stack is installed.
"""
import os as _os
from typing import Any as _Any

from . import stacks
from .base.patching import callers as _callers

__version__ = '0.1.0'


def _register() -> None:
    public = stacks.register_all()
    globals().update(public, __all__=sorted(public))


def _is_for_the_command_line() -> bool:
    """The script and `python -m` both import this file first, and most commands need no stack."""
    importer = next((frame.f_globals for frame in _callers() if frame.f_globals is not globals()
                     and 'importlib' not in frame.f_globals.get('__name__', '')), {})
    return importer.get('__name__') == 'runpy' or (
        _os.path.basename(importer.get('__file__') or '') == 'mm-trainhooks')


def __getattr__(name: str) -> _Any:
    """Registers our names when a command goes on to load a config that imports our classes."""
    if '__all__' not in globals() and (name[0].isupper() or name == '__all__'):
        _register()
    if name not in globals():
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return globals()[name]


if not _is_for_the_command_line():
    _register()
