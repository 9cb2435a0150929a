"""Runners and loops that can be stopped after any iteration."""
from __future__ import annotations

from typing import Any

from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from ..cancellable import Cancellable, Cancellation, paused_run
from .hook import EngineHook


class CancellationHook(Cancellation, EngineHook):
    pass


def _add_hook(runner: Runner, priority: str) -> None:
    if not any(isinstance(hook, Cancellation) for hook in runner.hooks):
        runner.register_hook(CancellationHook(), priority)


class _LoopWithCancel:
    def __init__(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        super().__init__(runner, *args, **kwargs)  # type: ignore[call-arg]
        # Last, because a loop may be built while the runner is going through its hooks.
        _add_hook(runner, 'LOWEST')


class EpochBasedTrainLoopWithCancel(_LoopWithCancel, EpochBasedTrainLoop):
    """Ends after the iteration in which `stop_training` or `runner.should_stop` is set."""


class IterBasedTrainLoopWithCancel(_LoopWithCancel, IterBasedTrainLoop):
    """Ends after the iteration in which `stop_training` or `runner.should_stop` is set."""


class _RunnerWithCancel(Cancellable, Runner):
    _stock_loop: type
    _own_loop: type

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _add_hook(self, 'HIGHEST')

    def build_train_loop(self, loop: Any) -> Any:
        by_epoch = self._stock_loop is EpochBasedTrainLoop
        if isinstance(loop, dict):
            loop = dict(loop)
            stock = loop.get('type') in (None, self._stock_loop, self._stock_loop.__name__)
            if stock and loop.get('by_epoch', by_epoch) == by_epoch:
                loop['type'] = self._own_loop
            if 'type' in loop:
                loop.pop('by_epoch', None)  # inherited from a base config, it would clash
        built = super().build_train_loop(loop)
        if not isinstance(built, self._stock_loop):
            other = IterBasedRunnerWithCancel if by_epoch else EpochRunnerWithCancel
            raise ValueError(f"runner_type='{type(self).__name__}' cannot run train_cfg's "
                             f"{type(built).__name__}; use runner_type='{other.__name__}'")
        return built

    def train(self) -> Any:
        """Train to the end, from wherever `step` has got to."""
        if paused_run(self) is None:
            return super().train()
        model = self.train_loop.run()
        self.call_hook('after_run')
        return model

    def step(self) -> Any:
        """Train one iteration with all its hooks, and return its outputs; None once it is over."""
        return self._one_step(self.train)


class EpochRunnerWithCancel(_RunnerWithCancel):
    """An epoch-based `Runner` with `should_stop`, `stop()` and `step()`."""

    _stock_loop = EpochBasedTrainLoop
    _own_loop = EpochBasedTrainLoopWithCancel


class IterBasedRunnerWithCancel(_RunnerWithCancel):
    """An iteration-based `Runner` with `should_stop`, `stop()` and `step()`."""

    _stock_loop = IterBasedTrainLoop
    _own_loop = IterBasedTrainLoopWithCancel
