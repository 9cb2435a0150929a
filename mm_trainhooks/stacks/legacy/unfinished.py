"""An iteration that was stopped in its evaluation, which MMCV runs amid `after_train_iter`."""
from __future__ import annotations

import functools
from typing import Any

import torch

from ...checkpoints.plain import DROP, to_plain
from ...data.seeding import SeededBatch
from ...run.driver import Driver
from . import internals
from .parts import Hook


def describe(run: Driver, evaluator: int) -> dict[str, Any]:
    """What the hooks that have not had their turn may want to see."""
    outputs = {key: value.detach() if isinstance(value, torch.Tensor) else value
               for key, value in run.runner.outputs.items()
               if key in ('loss', 'log_vars', 'num_samples')}
    outputs, indices = to_plain((outputs, run.step and run.step.indices), lambda *_: DROP)[0]
    return {'hook': evaluator, 'inner_iter': run.runner.inner_iter,
            'outputs': outputs, 'indices': indices}


def finish(run: Driver, evaluator: Any, pending: dict[str, Any]) -> None:
    """Call the rest of `after_train_iter`, from the evaluator on. Leaves `runner.iter` one low."""
    runner = run.runner
    rest = run.hooks[run.hooks.index(evaluator):]
    runner.mode, runner.data_loader, runner.outputs = 'train', run.loader, pending['outputs']
    if pending['indices'] and any(map(_may_read_the_batch, rest[1:])):
        runner.data_batch = _load_again(run, pending['indices'])
    internals.set_counters(runner, run.position.iter - 1, inner_iter=pending['inner_iter'])
    internals.refresh_eval_interval(evaluator, runner)
    for hook in rest:
        if hasattr(hook, 'time_sec_tot'):  # for the time left, which would divide by 0
            hook.start_iter = runner.iter
        run.call('after_train_iter', functools.partial(hook.after_train_iter, runner))


def _may_read_the_batch(hook: Hook) -> bool:
    return (not type(hook).__module__.startswith('mmcv.')
            and 'after_train_iter' in hook.get_triggered_stages())


def _load_again(run: Driver, indices: list[Any]) -> Any:
    key = run.batches.order.key(back=1)
    indices = indices if key is None else SeededBatch(indices, key)
    return run.loader.collate_fn([run.loader.dataset[index] for index in indices])
