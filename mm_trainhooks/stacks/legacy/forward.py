"""How a runner calls its model: `train_step`, or in some copies of MMCV the model itself."""
from __future__ import annotations

import copy
import inspect
from typing import Any

from ...base.patching import Patches


def calls_train_step(runner: Any) -> bool:
    methods = (inspect.unwrap(vars(kind)[name]) for kind in type(runner).__mro__
               for name in ('run_iter', 'train') if name in vars(kind))
    return hasattr(runner.model, 'train_step') and any(
        'train_step' in method.__code__.co_names for method in methods
        if inspect.isfunction(method))


def outputs_of(runner: Any, batch: Any) -> dict[str, Any]:
    """A forward pass through the DDP wrapper that leaves no trace on the runner."""
    if calls_train_step(runner):
        return runner.model.train_step(batch, runner.optimizer)
    patches = Patches()
    patches.set(runner, 'log_buffer', copy.deepcopy(runner.log_buffer))
    try:
        runner.run_iter(batch, train_mode=True)
        return vars(runner).pop('outputs')
    finally:
        patches.undo()
