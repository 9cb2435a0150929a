"""Runners that can be stopped after any iteration. The stock loops, without their sleeps."""
from __future__ import annotations

from typing import Any, Sequence

import torch

from ...base.patching import callers
from ..cancellable import Cancellable, Cancellation
from . import internals
from .hook import LegacyHook
from .parts import RUNNERS, EpochBasedRunner, IterBasedRunner, IterLoader

_KEEP_THE_NAME = (
    "Trainers choose the sampler and the evaluation interval by the name 'IterBasedRunner', so "
    "keep that name: runner = dict(type='IterBasedRunner', constructor='mm_trainhooks.WithCancel',"
    ' max_iters=...).')


class CancellationHook(Cancellation, LegacyHook):
    pass


class _RunnerWithCancel(Cancellable):
    _step_arguments: tuple[Any, Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_hook(CancellationHook())  # type: ignore[attr-defined]

    def step(self, data_loaders: Any = None, workflow: Any = None, **kwargs: Any) -> Any:
        """Train one iteration with all its hooks, and return its outputs; None once it is over.

        The first call takes the arguments of `run`, or just the training loader.
        """
        if data_loaders is not None:
            loaders = data_loaders if isinstance(data_loaders, (list, tuple)) else [data_loaders]
            self._step_arguments = list(loaders), workflow or [('train', 1)]
        if self._step_arguments is None:
            raise ValueError('The first step() needs the data: runner.step(train_loader)')
        return self._one_step(
            lambda: self.run(*self._step_arguments, **kwargs))  # type: ignore[attr-defined,misc]


def _check_workflow(runner: Any, loaders: Sequence[Any], workflow: Sequence[Any]) -> None:
    if len(loaders) != len(workflow) or not all(
            isinstance(mode, str) and hasattr(runner, mode) for mode, _ in workflow):
        raise ValueError(f'workflow={workflow!r} does not fit {len(loaders)} loaders; give one '
                         "pair for each, as in [('train', 1), ('val', 1)]")
    runner.logger.info('Hooks will be executed in the following order:\n%s',
                       runner.get_hook_info())


class EpochRunnerWithCancel(_RunnerWithCancel, EpochBasedRunner):
    """An `EpochBasedRunner` with `should_stop`, `stop()` and `step()`."""

    def run(self, data_loaders: Sequence[Any], workflow: Sequence[Any],
            max_epochs: int | None = None, **kwargs: Any) -> None:
        _check_workflow(self, data_loaders, workflow)
        epochs = max_epochs or self.max_epochs
        length = next(len(loader) for loader, (mode, _) in zip(data_loaders, workflow)
                      if mode == 'train')
        internals.set_limits(self, epochs * length, epochs)
        self.call_hook('before_run')
        while self.epoch < self.max_epochs:
            for loader, (mode, count) in zip(data_loaders, workflow):
                for _ in range(count):
                    if mode != 'train' or self.epoch < self.max_epochs:
                        getattr(self, mode)(loader, **kwargs)
        self.call_hook('after_run')

    def train(self, data_loader: Any, **kwargs: Any) -> None:
        self.model.train()
        self._one_epoch('train', data_loader, kwargs)
        internals.set_counters(self, epoch=self.epoch + 1)

    def val(self, data_loader: Any, **kwargs: Any) -> None:
        self.model.eval()
        with torch.no_grad():
            self._one_epoch('val', data_loader, {})

    def _one_epoch(self, mode: str, loader: Any, kwargs: dict[str, Any]) -> None:
        self.mode, self.data_loader = mode, loader
        self.call_hook(f'before_{mode}_epoch')
        for number, self.data_batch in enumerate(loader):  # noqa: B020 - hooks read it there
            internals.set_counters(self, inner_iter=number)
            self.call_hook(f'before_{mode}_iter')
            self.run_iter(self.data_batch, train_mode=mode == 'train', **kwargs)
            self.call_hook(f'after_{mode}_iter')
            del self.data_batch
            internals.set_counters(self, self.iter + (mode == 'train'))
        self.call_hook(f'after_{mode}_epoch')


class _RoundLoader(IterLoader):
    iter_loader: Any

    def __next__(self) -> Any:
        for batch in self.iter_loader:
            return batch
        self.iter_loader = internals.restart(self)
        return next(self.iter_loader)


class IterBasedRunnerWithCancel(_RunnerWithCancel, IterBasedRunner):
    """An `IterBasedRunner` with `should_stop`, `stop()` and `step()`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for frame in callers():
            runner_config = getattr(frame.f_locals.get('cfg'), 'runner', None)
            if ('IterBasedRunner' in frame.f_code.co_consts and isinstance(runner_config, dict)
                    and runner_config.get('type') != 'IterBasedRunner'):
                raise ValueError(f'{frame.f_code.co_name} would treat type='
                                 f'{runner_config.get("type")!r} as epoch-based. {_KEEP_THE_NAME}')
        super().__init__(*args, **kwargs)
        self._iter_loaders: dict[int, IterLoader] = {}

    def run(self, data_loaders: Sequence[Any], workflow: Sequence[Any],
            max_iters: int | None = None, **kwargs: Any) -> None:
        _check_workflow(self, data_loaders, workflow)
        if any(internals.is_evaluator(hook) and hook.by_epoch for hook in self.hooks):
            raise ValueError(f'An EvalHook with by_epoch=True would never run. {_KEEP_THE_NAME}')
        internals.set_limits(self, max_iters or self.max_iters, None)
        self.call_hook('before_run')
        for loader in data_loaders:  # kept, so that step() goes on where it was
            if id(loader) not in self._iter_loaders:
                self._iter_loaders[id(loader)] = _RoundLoader(loader)
        self.call_hook('before_epoch')
        while self.iter < self.max_iters:
            for loader, (mode, count) in zip(data_loaders, workflow):
                internals.set_counters(self, inner_iter=0)
                for _ in range(count):
                    if mode != 'train' or self.iter < self.max_iters:
                        getattr(self, mode)(self._iter_loaders[id(loader)], **kwargs)
        self._iter_loaders.clear()
        self.call_hook('after_epoch')
        self.call_hook('after_run')


class WithCancel:
    """A runner constructor: builds the runner "with cancel" for a stock `type`."""

    def __init__(self, runner_cfg: dict[str, Any],
                 default_args: dict[str, Any] | None = None) -> None:
        kinds = {'EpochBasedRunner': EpochRunnerWithCancel,
                 'IterBasedRunner': IterBasedRunnerWithCancel}
        if runner_cfg.get('type') not in kinds:
            raise ValueError(f"type={runner_cfg.get('type')!r} has no counterpart with cancel; "
                             f'use {" or ".join(map(repr, kinds))}')
        self._config = {**runner_cfg, 'type': kinds[runner_cfg['type']]}
        self._default_args = default_args

    def __call__(self) -> Any:
        return RUNNERS.build(self._config, default_args=self._default_args)
