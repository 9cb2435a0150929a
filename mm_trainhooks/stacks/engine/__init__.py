"""The MMEngine adapter. Importing it registers our names."""
from __future__ import annotations

import logging

from mmengine.logging import print_log
from mmengine.registry import DATA_SAMPLERS, HOOKS, LOOPS, RUNNERS

from ... import hooks
from ...data.samplers import PUBLIC as SAMPLERS
from ..registration import adapt, register
from . import runners
from .hook import EngineHook

PUBLIC: dict[str, type] = {}

for _registry, _classes in (
    (HOOKS, [adapt(hook, EngineHook, 'mm_trainhooks') for hook in hooks.PUBLIC.values()]),
    (DATA_SAMPLERS, SAMPLERS),
    (RUNNERS, [runners.EpochRunnerWithCancel, runners.IterBasedRunnerWithCancel]),
    (LOOPS, [runners.EpochBasedTrainLoopWithCancel, runners.IterBasedTrainLoopWithCancel]),
):
    _named = {kind.__name__: kind for kind in _classes}
    register(_registry, _named, lambda message: print_log(message, 'current', logging.WARNING))
    PUBLIC.update(_named)
