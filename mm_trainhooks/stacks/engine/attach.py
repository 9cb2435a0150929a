"""What `launching/startup` calls when an MMEngine runner is about to train."""
from __future__ import annotations

from typing import Any

from mmengine.registry import HOOKS

from .. import attach, cancellable
from .hook import EngineHook


def equip(runner: Any) -> None:
    if cancellable.paused_run(runner) is None:  # `step()` calls `train` again and again
        attach.add_hooks(runner, HOOKS.get, EngineHook)
