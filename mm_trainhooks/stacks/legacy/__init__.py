"""The MMCV 1.x adapter. Importing it registers our names."""
from __future__ import annotations

import logging

import torch

from ... import hooks
from ...base.patching import callers
from ...data.samplers import PUBLIC as SAMPLERS
from .. import common
from ..registration import adapt, register
from . import runners
from .hook import LegacyHook
from .parts import HOOKS, RUNNER_BUILDERS, RUNNERS, CheckpointLoader
from .state import read_checkpoint

PUBLIC: dict[str, type] = {sampler.__name__: sampler for sampler in SAMPLERS}

for _registry, _classes in (
    (HOOKS, [adapt(hook, LegacyHook, 'mm_trainhooks.legacy')
             for hook in hooks.PUBLIC.values()]),
    (RUNNERS, [runners.EpochRunnerWithCancel, runners.IterBasedRunnerWithCancel]),
):
    _named = {kind.__name__: kind for kind in _classes}
    register(_registry, _named, logging.getLogger('mm_trainhooks').warning)
    PUBLIC.update(_named)

if RUNNER_BUILDERS is not None:
    register(RUNNER_BUILDERS, {'WithCancel': runners.WithCancel},
             logging.getLogger('mm_trainhooks').warning)

# A script initializes its model before it builds any hook, so this cannot wait for one.
common.check_initial_weights(CheckpointLoader, read_checkpoint, lambda: any(
    frame.f_code.co_name in ('init_weights', '__init__')
    and isinstance(frame.f_locals.get('self'), torch.nn.Module) for frame in callers()))
