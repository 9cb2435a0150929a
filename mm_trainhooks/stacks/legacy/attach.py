"""What `launching/startup` calls when an MMCV 1.x runner has been built."""
from __future__ import annotations

from typing import Any

from .. import attach
from .hook import LegacyHook, attachment_of
from .parts import HOOKS


def equip(runner: Any) -> None:
    """The hooks come last of all, when it is known which of them the script has registered."""
    attachment = attachment_of(runner)
    attachment.coming = [HOOKS.get(name) for name, _ in attach.wanted()]
    attachment.before_training = lambda: attach.add_hooks(runner, HOOKS.get, LegacyHook)
