"""What configs name. Each is written once; `stacks` makes a hook of each stack from it."""
import importlib

from ..base.hook_table import HOOKS

PUBLIC: 'dict[str, type]' = {
    name: getattr(importlib.import_module(f'{__name__}.{row.module}'), name)
    for name, row in HOOKS.items()}
globals().update(PUBLIC)
