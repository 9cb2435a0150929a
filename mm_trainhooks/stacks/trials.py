"""What a trial's stand-in config calls, from inside whichever stack is loading it."""
from __future__ import annotations

import importlib
from typing import Any

from .. import hooks
from ..base.patching import callers
from ..trials import stand_in
from ..trials.trial import Plan


def settings(folder: str) -> dict[str, Any]:
    packages = (frame.f_globals.get('__name__', '').partition('.')[0] for frame in callers())
    loader = next(package for package in packages if package in ('mmengine', 'mmcv'))
    stack = importlib.import_module(
        f'{__package__}.{"engine" if loader == "mmengine" else "legacy"}.trials')
    return stand_in.settings(Plan.read(folder), stack, {hook.__name__ for hook in hooks.PUBLIC})
