"""A training run on an MMCV 1.x runner."""
from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader

from ...base import torch_internals
from ...checkpoints import format
from ...data.file_backend import FileBackend
from ...logs.resumer import LogResumer
from ...logs.scalars import ScalarLog
from ...recovery.responses import Responses
from ...run.driver import CallHooks, Driver, LeaveLoop, Paused
from ...run.events import Position
from ...run.metrics import Metrics
from ...run.probe import StepProbe
from ...sanity.recipe import Recipe
from ...validation.adapter import Adapter
from .. import cancellable, common
from ..shared_internals import serving
from . import internals, unfinished
from .file_backend import LegacyFileBackend
from .forward import outputs_of
from .launch import Launch
from .logs import LegacyLogResumer
from .metrics import LegacyMetrics
from .parts import (
    CheckpointHook,
    CheckpointLoader,
    EpochBasedRunner,
    IterBasedRunner,
    OptimizerHook,
    is_module_wrapper,
)
from .probe import LegacyProbe
from .recipe import LegacyRecipe
from .responses import LegacyResponses
from .scalars import LegacyScalarLog
from .state import LegacyState, read_checkpoint
from .validation import LegacyAdapter


class LegacyRun(Driver):
    stack = 'mmcv'
    implementations = {FileBackend: LegacyFileBackend, ScalarLog: LegacyScalarLog,
                       StepProbe: LegacyProbe, LogResumer: LegacyLogResumer,
                       Responses: LegacyResponses, Recipe: LegacyRecipe,
                       Metrics: LegacyMetrics, Adapter: LegacyAdapter}
    read_checkpoint = staticmethod(read_checkpoint)
    state: LegacyState

    def __init__(self, runner: Any, launch: Launch) -> None:
        self.runner, self.launch = runner, launch
        super().__init__(Path(runner.work_dir or '.').absolute(), runner.logger,
                         isinstance(runner, EpochBasedRunner), type(runner).__name__)
        if not isinstance(runner, (EpochBasedRunner, IterBasedRunner)):
            self.refuse('it is no subclass of EpochBasedRunner or IterBasedRunner')
        if runner.work_dir is None:
            self.refuse('it has no work_dir')
        if len({id(loader) for loader, _ in launch.flows('train')}) != 1:
            self.refuse("its workflow does not have exactly one loader for 'train'")
        self._loader = self._first_loader = launch.flows('train')[0][0]
        self.evaluators = [hook for hook in runner.hooks if internals.is_evaluator(hook)]
        self._accumulators = [hook for hook in runner.hooks if hasattr(hook, 'cumulative_iters')]
        self._calls_to_skip: list[str] = []
        self._over = False
        # Is given an EvalHook and its evaluation, to run between the events of a validation.
        self.around_evaluation: Callable[..., Any] = lambda hook, evaluate: evaluate()
        self.state = LegacyState(self, launch, self.evaluators)
        self.listen(common.PruningGuard())
        self._stock_call_hook = runner.call_hook
        self.patches.set(runner, 'call_hook', self._call_hook)
        self.patches.wrap(runner, 'train', self._train)
        self.patches.wrap(runner, 'val', self._val)
        self.patches.wrap(runner, 'save_checkpoint', self._stock_save)
        for hook in self.evaluators:
            internals.wrap_evaluation(self.patches, hook, functools.partial(self._evaluate, hook))

    @property
    def model(self) -> torch.nn.Module:
        model = self.runner.model
        return model.module if is_module_wrapper(model) else model

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        optimizer = self.runner.optimizer
        if isinstance(optimizer, dict):
            return list(optimizer.values())
        return [optimizer] if optimizer else []

    @property
    def loader(self) -> DataLoader:
        # For the length of an epoch, the runner reads whatever a hook has put there.
        replaced = self.runner.data_loader if self.stage == 'before_train_epoch' else None
        return replaced if isinstance(replaced, DataLoader) else self._loader

    @property
    def val_loaders(self) -> list[Any]:
        return [*(loader for loader, _ in self.launch.flows('val')),
                *(getattr(hook, 'dataloader', None) for hook in self.evaluators)]

    @property
    def max_iters(self) -> int:
        return self.launch.limit * (len(self._first_loader) if self.by_epoch else 1)

    @property
    def max_epochs(self) -> int | None:
        return self.launch.limit if self.by_epoch else None

    @property
    def seed(self) -> int:
        seed = (self.runner.meta or {}).get('seed')
        return torch.initial_seed() % 2**31 if seed is None else int(seed)

    @property
    def config_text(self) -> str:
        return (self.runner.meta or {}).get('config') or ''

    @property
    def load_from(self) -> str | None:
        return self.launch.load_from

    @property
    def gradients_pending(self) -> bool:
        return any(self.position.iter % hook.cumulative_iters for hook in self._accumulators
                   ) and self.position.iter != self.max_iters

    def throwaway_backward(self, batch: Any) -> None:
        if not any(isinstance(hook, OptimizerHook) for hook in self.hooks):
            self.not_exact('this model steps its own optimizer, so the first step on three or '
                           'more ranks may sum gradients in another order')
            return
        outputs_of(self.runner, batch)['loss'].backward()

    def _set_counters(self, iteration: int, epoch: int) -> None:
        internals.set_counters(self.runner, iteration, epoch)

    def call_as_at(self, hook: Any, stage: str, position: Position) -> None:
        self.runner.data_loader = self._loader
        super().call_as_at(hook, stage, position)
        if position.epoch == self.position.epoch:
            self._take_loader()

    def _take_loader(self) -> None:
        if isinstance(self.runner.data_loader, DataLoader):
            self._loader = self.runner.data_loader

    def _begin_epoch_hooks(self, hooks: CallHooks) -> None:
        hooks()
        self._take_loader()

    def drive(self, stock_run: Callable[[], Any]) -> Any:
        try:
            with self.guard():
                cancellable.enter(self.runner, self)
                if self.started:
                    self._find_place_in_workflow()
                else:
                    self._load_stock()
                result = stock_run()
        except Paused:
            self.set_paused(True)
            return None
        self.launch.used()
        self.close()
        return result

    def _load_stock(self) -> None:
        """Loads before any `before_run`, because EMA hooks copy the weights there."""
        launch = self.launch
        if not self.resumes_itself and launch.stock_resume is not None:
            launch.stock_resume()
        elif not self.resumed and self.weight_loader is not None and launch.load_from:
            with serving(CheckpointLoader, launch.load_from, self.weight_loader(launch.load_from)):
                self.runner.load_checkpoint(launch.load_from)

    def _begin(self, hooks: CallHooks) -> None:
        hooks()  # EMA hooks add their buffers to the model here, so the weights come after
        self.emit('on_load')
        self.emit('on_weights')
        self.start()
        if self.nothing_to_do:
            self._leave_loop()
            return
        if self.resumes_itself:
            self._find_place_in_workflow()
            self.count_accumulation_from_start()
        self.begin_training(lambda: None)

    def count_accumulation_from_start(self) -> None:
        """Before 1.7 the hook counts from the resumed iteration, and then divides by zero."""
        for hook in self._accumulators:
            hook.remainder_iters = self.max_iters % hook.cumulative_iters
            hook.divisible_iters = self.max_iters - hook.remainder_iters
            hook.initialized = True

    def _find_place_in_workflow(self) -> None:
        trained = self.position.epoch if self.by_epoch else self.position.iter
        self._calls_to_skip = self.launch.calls_done(trained)

    def _skips_call(self) -> bool:
        if self._calls_to_skip:
            self._calls_to_skip.pop()
            internals.set_counters(self.runner, inner_iter=self.runner.inner_iter + 1)
            return True
        return self._over

    def _train(self, stock_train: Callable[..., Any], data_loader: Any, **kwargs: Any) -> None:
        if self._skips_call():
            return
        if self.by_epoch and self._loader is not self._first_loader:
            data_loader = self._loader  # of a switch that was replayed for this epoch
        elif not self.by_epoch:
            self._follow_iter_loader(data_loader)
            internals.set_loader_epoch(data_loader, self.batches.order.epoch_of(data_loader))
        with self._leaving():
            stock_train(data_loader, **kwargs)

    def _follow_iter_loader(self, iter_loader: Any) -> None:
        loader = internals.loader_behind(iter_loader)
        if loader is not self._loader and self.resumes_itself and isinstance(loader, DataLoader):
            torch_internals.stop_workers(iter_loader.iter_loader)
            torch_internals.drop_persistent_workers(loader)
            self._loader = loader
            iter_loader.iter_loader = self.follow_replaced_loader()

    def _val(self, stock_val: Callable[..., Any], data_loader: Any, **kwargs: Any) -> None:
        if not self._skips_call():
            with self._leaving():
                stock_val(data_loader, **kwargs)

    @contextlib.contextmanager
    def _leaving(self) -> Any:
        try:
            yield
        except LeaveLoop:
            self._sync_counters()
            self.end()
            if self._epoch_open and self.by_epoch:
                # The hooks left out would label half an epoch as a whole one.
                for hook in self.hooks:
                    if not isinstance(hook, CheckpointHook) and hook not in self.evaluators:
                        self.call('after_train_epoch',
                                  functools.partial(hook.after_train_epoch, self.runner))
            self._leave_loop()

    def _leave_loop(self) -> None:
        self._over = True
        internals.set_limits(self.runner, 0, 0 if self.by_epoch else None)

    def pass_begins(self, number: int, delivered: int) -> None:
        self.position = Position(self.position.iter, number, delivered)

    def _call_hook(self, fn_name: str) -> None:
        def hooks() -> None:
            self.call(fn_name, lambda: self._stock_call_hook(fn_name))

        if self.stage is not None or self.paused:
            hooks()
        elif fn_name in ('before_train_iter', 'after_train_iter'):
            self._follow_step(fn_name, hooks)
        elif fn_name == 'before_run':
            if not self.started:
                with self._leaving():
                    self._begin(hooks)
        elif fn_name == 'before_epoch':  # the whole of an iteration-based run
            if not self._over:
                with self._leaving():
                    self.begin_epoch(hooks)
        elif fn_name == 'before_train_epoch':
            self.begin_epoch(functools.partial(self._begin_epoch_hooks, hooks))
        elif fn_name == 'after_train_epoch':
            self._loader = self._first_loader
            self.batches.order.follow(self._loader)
            self.end_epoch(hooks)
        elif fn_name in ('after_epoch', 'after_run'):
            self._follow_end(fn_name, hooks)
        elif fn_name == 'before_val_epoch':
            self.begin_validation()
            hooks()
        else:
            if fn_name == 'before_val_iter':  # an iteration-based workflow has no val epoch
                self.enter_phase('validation')
            hooks()
            if fn_name == 'after_val_epoch':
                self.end_validation(self._workflow_means())

    def _follow_step(self, stage: str, hooks: CallHooks) -> None:
        if stage == 'after_train_iter':
            self.end_step(hooks, self.runner.outputs)
            return
        if self.by_epoch:  # the runner's `enumerate` starts from 0, wherever the epoch does
            internals.set_counters(self.runner, inner_iter=self.position.inner_iter)
        self.begin_step(hooks, self.step and self.step.batch)

    def _follow_end(self, stage: str, hooks: CallHooks) -> None:
        internals.set_limits(self.runner, self.max_iters, self.max_epochs)
        if stage == 'after_run':
            self.end()
            hooks()
        elif self._epoch_open:
            self.end_epoch(hooks)

    def _workflow_means(self) -> dict[str, Any]:
        buffer = self.runner.log_buffer
        return {key: sum(value * n for value, n in zip(values, buffer.n_history[key]))
                / sum(buffer.n_history[key])
                for key, values in buffer.val_history.items() if key not in ('time', 'data_time')}

    def _epoch_exhausted(self) -> None:
        # The evaluation will come amid the end-of-epoch hooks, so this is the last safe point.
        self.validation_pending = any(hook.by_epoch and internals.will_evaluate(hook, self.runner)
                                      for hook in self.evaluators)
        if self.validation_pending:
            self.safe_point()

    def _evaluate(self, hook: Any, stock_evaluate: Callable[[Any], Any], runner: Any) -> Any:
        if self.stage not in ('after_train_iter', 'after_train_epoch'):
            return stock_evaluate(runner)
        mid_iteration = self.stage == 'after_train_iter'
        if mid_iteration:
            self.state.pending_evaluation = unfinished.describe(self, self.evaluators.index(hook))
        self.begin_validation(save=mid_iteration)
        result = self.around_evaluation(hook, functools.partial(stock_evaluate, runner))
        self.state.pending_evaluation = None
        self.end_validation({key: value for key, value in runner.log_buffer.output.items()
                             if key != 'eval_iter_num'})
        return result

    def _validate_now(self) -> None:
        runner, pending = self.runner, self.state.pending_evaluation
        if pending is not None and pending['hook'] < len(self.evaluators):
            unfinished.finish(self, self.evaluators[pending['hook']], pending)
            self._sync_counters()
        elif self.by_epoch and self.position.inner_iter:
            return  # it comes by itself, with the end-of-epoch hooks
        elif self.by_epoch:
            skipped, self._calls_to_skip = self._calls_to_skip, []
            for loader, count in self.launch.flows('val')[:1]:
                for _ in range(count):
                    runner.val(loader)
            self._calls_to_skip = skipped
        self.validation_pending, self.state.pending_evaluation = False, None

    def _stock_save(self, stock_save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner, stamped = self.runner, {}  # type: ignore[var-annotated]
        if self.started:
            self.emit('on_stock_save', stamped)
        # The runner merges its `meta` into the checkpoint's.
        before, runner.meta = runner.meta, {**(runner.meta or {}), **stamped}
        if not stamped:
            runner.meta.pop(format.KEY, None)
        try:
            with self.state.stock_save_lock, common.writing_safely(self):
                return stock_save(*args, **kwargs)
        finally:
            runner.meta = before
