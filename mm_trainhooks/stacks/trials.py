"""What a trial's config calls, from inside whichever stack is loading it."""
from __future__ import annotations

import importlib
from typing import Any

from ..base.patching import callers
from ..trials import trial_config
from ..trials.trial import Plan
from . import attach


def settings(folder: str) -> dict[str, Any]:
    packages = (frame.f_globals.get('__name__', '').partition('.')[0] for frame in callers())
    loader = next(package for package in packages if package in ('mmengine', 'mmcv'))
    stack = importlib.import_module(
        f'{__package__}.{"engine" if loader == "mmengine" else "legacy"}.trials')
    cfg = trial_config.settings(Plan.read(folder), stack)
    # For a script that ignores custom_hooks, and so also the user's own among them.
    attach.ask_for([entry for entry in cfg['custom_hooks']
                    if entry.get('type') in (trial_config.TRIAL_HOOK, trial_config.RESUME_HOOK)])
    return cfg
