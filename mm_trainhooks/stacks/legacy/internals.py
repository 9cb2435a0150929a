"""Every use of a private attribute of MMCV 1.x, with its reason."""
from __future__ import annotations

from typing import Any, Callable

from ...base.patching import Patches
from ...data.stock_samplers import tell_epoch


def set_counters(runner: Any, iteration: int | None = None, epoch: int | None = None,
                 inner_iter: int | None = None) -> None:
    """The public properties have no setters."""
    for name, value in (('_iter', iteration), ('_epoch', epoch), ('_inner_iter', inner_iter)):
        if value is not None:
            setattr(runner, name, value)


def set_limits(runner: Any, max_iters: int | None, max_epochs: int | None) -> None:
    """Lowering them is the only way out of the loop in `run`."""
    runner._max_iters, runner._max_epochs = max_iters, max_epochs


def set_loader_epoch(iter_loader: Any, epoch: int) -> None:
    """IterBasedRunner takes its epoch from here before each iteration."""
    iter_loader._epoch = epoch


def loader_behind(iter_loader: Any) -> Any:
    return getattr(iter_loader, '_dataloader', None)


def wrap_evaluation(patches: Patches, hook: Any, wrapper: Callable[..., Any]) -> None:
    """Validation is a hook here, and this is where it starts; projects override the same."""
    patches.wrap(hook, '_do_evaluate', wrapper)


def wrap_evaluation_schedule(patches: Patches, hook: Any, wrapper: Callable[..., bool]) -> None:
    """The public `interval` won't do: mmdet's hooks set it anew before each iteration."""
    patches.wrap(hook, '_should_evaluate', wrapper)


def is_evaluator(hook: Any) -> bool:
    return all(hasattr(hook, name) for name in ('_do_evaluate', '_should_evaluate', 'by_epoch'))


def will_evaluate(hook: Any, runner: Any) -> bool:
    return bool(hook._should_evaluate(runner))


def refresh_eval_interval(hook: Any, runner: Any) -> None:
    """mmdet's dynamic intervals are brought up to date only before an iteration."""
    if hasattr(hook, '_decide_interval'):
        hook._decide_interval(runner)


def restart(iter_loader: Any) -> Any:
    """The next pass of an IterLoader, whose own code for this sleeps for 2 s."""
    iter_loader._epoch += 1
    tell_epoch(iter_loader._dataloader, iter_loader._epoch)
    return iter(iter_loader._dataloader)


def save_best_only_if_scored(hook: Any, patches: Patches) -> None:
    """MMCV's EvalHook makes this test itself. mmseg's does not."""
    def save(original: Callable[..., Any], runner: Any, key_score: Any) -> None:
        if key_score is not None:
            original(runner, key_score)

    if hasattr(hook, '_save_ckpt'):
        patches.wrap(hook, '_save_ckpt', save)


def wrap_saving_of_the_best(patches: Patches, hook: Any, wrapper: Callable[..., None]) -> None:
    """Projects call this from their own `_do_evaluate`, while the scored weights are in place."""
    patches.wrap(hook, '_save_ckpt', wrapper)


def save_if_best(hook: Any, runner: Any, key_score: Any) -> None:
    hook._save_ckpt(runner, key_score)


def evaluate_now(hook: Any, runner: Any) -> None:
    """Evaluates without our own wrappers, which follow the run."""
    type(hook)._do_evaluate(hook, runner)
