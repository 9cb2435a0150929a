"""Every use of a private attribute of MMEngine, with its reason."""
from __future__ import annotations

import sys
from typing import Any, Callable

from mmengine.optim import OptimWrapperDict

from ...base.patching import Patches
from ...checkpoints.rank_state import Attributes


def set_counters(loop: Any, iteration: int, epoch: int) -> None:
    """The public properties have no setters."""
    loop._iter, loop._epoch = iteration, epoch


def load_request(runner: Any) -> tuple[bool, str | None]:
    """`resume` and `load_from`. `runner.cfg` lacks them if the runner was built by hand."""
    return bool(runner._resume), None if runner._load_from is None else str(runner._load_from)


def mark_resuming(runner: Any) -> None:
    """EMAHook restores its average only when this is set."""
    runner._resume = True


def wrap_weight_initialization(patches: Patches, runner: Any, wrapper: Callable[..., None]) -> None:
    """A patch on the model's own `init_weights` would be copied by hooks that copy the model."""
    patches.wrap(runner, '_init_model_weights', wrapper)


def wrap_publishing(patches: Patches, hook: Any, wrapper: Callable[..., None]) -> None:
    """`published_keys` chooses among the top keys only, and our stamp is inside `meta`."""
    patches.wrap(hook, '_publish_model', wrapper)


def is_ready_to_train(runner: Any) -> bool:
    """The public property would build the loop."""
    return not any(isinstance(part, (dict, type(None))) for part in (
        getattr(runner, '_train_loop', None), getattr(runner, 'optim_wrapper', None)))


def randomness(runner: Any) -> dict[str, Any]:
    return runner._randomness_cfg


def train_loader_config(runner: Any) -> Any:
    """Returns what the runner was given: a dict, or a DataLoader that cannot be built again."""
    return runner._train_dataloader


def is_stock_iterator(iterator: Any) -> bool:
    return type(iterator).__name__ == '_InfiniteDataloaderIterator'


def running_iterator(loop: Any) -> Any:
    """torch's iterator, which IterBasedTrainLoop starts in its constructor. May be None."""
    return getattr(loop.dataloader_iterator, '_iterator', None)


def loader_behind(iterator: Any) -> Any:
    return iterator._dataloader


def set_running_iterator(loop: Any, iterator: Any) -> None:
    loop.dataloader_iterator._dataloader = loop.dataloader
    loop.dataloader_iterator._iterator = iterator


def refresh_val_interval(loop: Any) -> None:
    """With dynamic intervals, `val_interval` is brought up to date only after an iteration."""
    loop._decide_current_val_interval()


def wrappers(optim_wrapper: Any) -> list[Any]:
    is_dict = isinstance(optim_wrapper, OptimWrapperDict)
    return list(optim_wrapper.values()) if is_dict else [optim_wrapper]


def is_accumulating(wrapper: Any) -> bool:
    """`should_update` alone is also False for a wrapper that doesn't count at all."""
    return getattr(wrapper, '_accumulative_counts', 1) > 1 and not wrapper.should_update()


def accumulation(wrapper: Any) -> int:
    """The wrapper has no public attribute for its `accumulative_counts`."""
    return getattr(wrapper, '_accumulative_counts', 1)


def backward_count(wrapper: Any) -> Attributes:
    """It times the accumulation, and inside an OptimWrapperDict stock resume leaves it at 0."""
    return Attributes(wrapper, '_inner_count')


def forward_losses(wrapped_model: Any, data: Any) -> Any:
    return wrapped_model._run_forward(data, mode='loss')


def resumed_keys(message_hub: Any) -> dict[str, bool]:
    """`state_dict` has them too, but deep-copies every history on the way."""
    return message_hub._resumed_keys


def set_history(buffer: Any, values: Any, counts: Any) -> None:
    """`data` has no setter, and the constructor copies."""
    buffer._log_history, buffer._count_history = values, counts


def scheduler_functions() -> dict[str, Any]:
    """OneCycle schedulers put one of these into their `state_dict`."""
    from mmengine.optim import OneCycleParamScheduler as owner

    name = f'{owner.__module__}.{owner.__name__}'
    return {name: owner, f'{name}._annealing_cos': owner._annealing_cos,
            f'{name}._annealing_linear': owner._annealing_linear}


def settings_of(config: Any) -> dict[str, Any]:
    """The public `to_dict` turns a pure-Python config's classes into strings that may not build."""
    return config._to_lazy_dict()


def to_cpu(results: Any) -> Any:
    """`BaseMetric.evaluate` does this before it calls `compute_metrics`."""
    return sys.modules['mmengine.evaluator.metric']._to_cpu(results)


def replace_collection(patches: Patches, collect: Callable[..., Any]) -> None:
    """Metrics import `collect_results` by name, and that looks this function up in its module."""
    patches.set(sys.modules['mmengine.dist.dist'], 'collect_results_cpu', collect)
