"""The base that makes one of our hooks an MMEngine hook."""
from __future__ import annotations

import os
from typing import Any, Callable

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.runner.checkpoint import CheckpointLoader

from ... import hooks
from ...base.patching import Patches, callers
from ...run import UnsupportedError
from ...run.events import Listener
from .. import common
from ..registration import SCOPE, clash
from ..shared_internals import is_served, serving
from .run import EngineRun
from .state import read_checkpoint

_SAFE_LOADING = '_mm_trainhooks_safe_loading'


class EngineHook(Hook):
    # First, so that a loader rebuilt for the checkpoint's seed is the one that other hooks see.
    priority = 'HIGHEST'

    def before_run(self, runner: Any) -> None:
        if self is not next(hook for hook in runner.hooks if isinstance(hook, Listener)):
            return
        if isinstance(runner, Runner) and not hasattr(runner, _SAFE_LOADING):
            patches = Patches()
            patches.wrap(runner, 'load_checkpoint', _load_safely)
            setattr(runner, _SAFE_LOADING, patches)
        if _is_training(runner):
            if not isinstance(runner, Runner):
                raise UnsupportedError(
                    f'mm_trainhooks does not support {type(runner).__name__}, nor the FSDP, '
                    'DeepSpeed and ColossalAI strategies that it runs. Use Runner.')
            _report_clashes(runner)
            EngineRun(runner).open()


def _is_training(runner: Any) -> bool:
    # `before_run` comes the same way from train, val and test; only the caller tells them apart.
    entries = (frame.f_code.co_name for frame in callers() if frame.f_locals.get('self') is runner)
    return next((name for name in entries if name in ('train', 'val', 'test')), '') == 'train'


def _load_safely(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock loading fails on its own checkpoints from torch 2.6, and runs their code before."""
    path = os.fspath(filename)
    if is_served(CheckpointLoader, path) or not common.is_local_file(path):
        return original(path, *args, **kwargs)
    checkpoint = read_checkpoint(path)
    common.drop_config(checkpoint)
    with serving(CheckpointLoader, path, checkpoint):
        return original(path, *args, **kwargs)


def _report_clashes(runner: Runner) -> None:
    scope = runner.default_scope.scope_name if runner.default_scope else None
    registry = HOOKS.children.get(scope, HOOKS)
    for hook in hooks.PUBLIC:
        theirs = registry.module_dict.get(hook.__name__) or HOOKS.module_dict.get(hook.__name__)
        if theirs is not None and theirs is not HOOKS.children[SCOPE].module_dict[hook.__name__]:
            runner.logger.info(clash(hook.__name__, theirs))
