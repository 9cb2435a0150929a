"""What a trial's stand-in config calls, from inside whichever stack is loading it."""
from __future__ import annotations

import importlib
from typing import Any

from .. import hooks
from ..base.patching import callers
from ..trials import stand_in
from ..trials.trial import Plan
from . import attach


def settings(folder: str) -> dict[str, Any]:
    packages = (frame.f_globals.get('__name__', '').partition('.')[0] for frame in callers())
    loader = next(package for package in packages if package in ('mmengine', 'mmcv'))
    stack = importlib.import_module(
        f'{__package__}.{"engine" if loader == "mmengine" else "legacy"}.trials')
    cfg = stand_in.settings(Plan.read(folder), stack, {hook.__name__ for hook in hooks.PUBLIC})
    # For a script that ignores custom_hooks, and so also the user's own among them.
    attach.ask_for([entry for entry in cfg['custom_hooks']
                    if entry.get('type') in (stand_in.TRIAL_HOOK, stand_in.RESUME_HOOK)])
    return cfg
