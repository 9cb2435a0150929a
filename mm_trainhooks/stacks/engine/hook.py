"""The base that makes one of our hooks an MMEngine hook."""
from __future__ import annotations

import functools
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.runner.checkpoint import CheckpointLoader

from ...base.patching import Patches, callers
from ...run import UnsupportedError
from ...run.events import Listener
from .. import common
from ..registration import add_recommended, report_clashes
from . import internals
from .run import ATTACHED, EngineRun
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
            patches.wrap(runner, 'load_checkpoint',
                         functools.partial(common.load_safely, CheckpointLoader, read_checkpoint))
            setattr(runner, _SAFE_LOADING, patches)
        if _is_training(runner):
            if not isinstance(runner, Runner):
                raise UnsupportedError(
                    f'mm_trainhooks does not support {type(runner).__name__}, nor the FSDP, '
                    'DeepSpeed and ColossalAI strategies that it runs. Use Runner.')
            report_clashes(HOOKS, runner, runner.default_scope and runner.default_scope.scope_name)
            add_recommended(runner, HOOKS.get)
            EngineRun(runner).open()

    def before_train(self, runner: Any) -> None:
        if not hasattr(runner, ATTACHED):
            raise UnsupportedError(
                f'mm_trainhooks cannot follow {type(runner).__name__}: its training loop was '
                "started outside train(). Call runner.train(), or build the loop and the optimizer "
                "and then call_hook('before_run'), as that does.")


def _is_training(runner: Any) -> bool:
    # `before_run` comes the same way from train, val and test; only the caller tells them apart.
    entries = (frame.f_code.co_name for frame in callers() if frame.f_locals.get('self') is runner)
    entry = next((name for name in entries if name in ('train', 'val', 'test')), None)
    return entry == 'train' or (entry is None and internals.is_ready_to_train(runner))
