"""A training run on MMEngine's `Runner`."""
from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

import torch
from mmengine.hooks import CheckpointHook
from mmengine.model import is_model_wrapper
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from mmengine.runner.checkpoint import CheckpointLoader
from torch.utils.data import DataLoader

from ...base.patching import class_names
from ...checkpoints import format
from ...checkpoints.reading import UntrustedCheckpointError
from ...data.file_backend import FileBackend
from ...logs.resumer import LogResumer
from ...logs.scalars import ScalarLog
from ...recovery.responses import Responses
from ...run.driver import CallHooks, Driver, LeaveLoop, Paused
from ...run.metrics import Metrics
from ...run.probe import StepProbe
from ...run.state import Checkpoint
from ...sanity.recipe import Recipe
from ...validation.adapter import Adapter
from .. import cancellable, common
from ..shared_internals import serving, wrap_local_loader
from . import internals, loaders, schedule
from .file_backend import EngineFileBackend
from .history import FlatHistory
from .logs import EngineLogResumer
from .metrics import EngineMetrics
from .probe import EngineProbe
from .recipe import EngineRecipe
from .responses import EngineResponses
from .scalars import EngineScalarLog
from .state import Captured, EngineState, holds_objects, read_checkpoint
from .validation import EngineAdapter

_SHARDED = {'FullyShardedDataParallel', 'FSDPModule', 'DeepSpeedEngine', 'MMDeepSpeedEngineWrapper'}
ATTACHED = '_mm_trainhooks_run'


def _initialize_safely(initialize: Callable[[], None]) -> None:
    undo = common.check_initial_weights(CheckpointLoader, read_checkpoint)
    try:
        initialize()
    finally:
        undo()


def _publish_without_stamp(publish: Callable[..., None], runner: Runner, path: Any) -> None:
    """A published copy is for others, and holds nothing of this package's."""
    def load(original: Callable[..., Checkpoint], *args: Any, **kwargs: Any) -> Checkpoint:
        try:
            checkpoint = read_checkpoint(str(path))
        except UntrustedCheckpointError:  # the stack has pickled some object in this very run
            checkpoint = original(*args, **kwargs)
        checkpoint.pop(format.KEY, None)
        checkpoint.get('meta', {}).pop(format.KEY, None)
        return checkpoint

    undo = wrap_local_loader(CheckpointLoader, load)
    try:
        publish(runner, path)
    finally:
        undo()


class EngineRun(Driver):
    stack = 'mmengine'
    implementations = {FileBackend: EngineFileBackend, ScalarLog: EngineScalarLog,
                       StepProbe: EngineProbe, LogResumer: EngineLogResumer,
                       Responses: EngineResponses, Recipe: EngineRecipe,
                       Metrics: EngineMetrics, Adapter: EngineAdapter}
    read_checkpoint = staticmethod(read_checkpoint)
    state: EngineState

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.loop = loop = runner.train_loop
        if hasattr(runner, ATTACHED):
            getattr(runner, ATTACHED).close()  # an earlier train() failed outside our sight
        super().__init__(Path(runner.work_dir), runner.logger,
                         isinstance(loop, EpochBasedTrainLoop), type(loop).__name__)
        self._check_support()
        self.state = EngineState(self)
        self.listen(FlatHistory(runner))
        self.listen(common.PruningGuard())
        self._wrappers = internals.wrappers(runner.optim_wrapper)
        self._config_text: str | None = None
        self._loaded = self._iter_hidden = False
        self._metrics: dict[str, Any] = {}
        self._iterator: Any = None  # what an iteration-based loop takes its batches from
        self._stock_call_hook = runner.call_hook
        self.patches.set(runner, ATTACHED, self)
        self.patches.set(runner, 'call_hook', self._call_hook)
        self.patches.wrap(runner, 'load_or_resume', self._load)
        self.patches.wrap(loop, 'run', self._run_loop)
        if self.by_epoch:
            self.patches.wrap(loop, 'run_iter', self._run_iter)
        self.patches.wrap(runner, 'save_checkpoint', self._stock_save)
        internals.wrap_weight_initialization(self.patches, runner, _initialize_safely)
        for hook in self.hooks:
            if isinstance(hook, CheckpointHook):
                internals.wrap_publishing(self.patches, hook, _publish_without_stamp)

    def _check_support(self) -> None:
        if not isinstance(self.loop, (EpochBasedTrainLoop, IterBasedTrainLoop)):
            self.refuse('it is no subclass of EpochBasedTrainLoop or IterBasedTrainLoop')
        if not self.by_epoch and not internals.is_stock_iterator(
                getattr(self.loop, 'dataloader_iterator', None)):
            self.refuse('it has a dataloader_iterator of its own')
        if class_names(self.runner.model) & _SHARDED:
            self.refuse(f'its model is sharded by {type(self.runner.model).__name__}')

    def _stock_save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # CheckpointHook calls this on every rank, but only rank 0 would join ZeRO's collective.
        if self.ranks.is_main or not any('ZeroRedundancyOptimizer' in class_names(each)
                                         for each in self.optimizers):
            with common.writing_safely(self):
                original(*args, **kwargs)
        elif kwargs.get('save_optimizer') and not self.state.collecting:
            self.runner.optim_wrapper.state_dict()

    @property
    def drivers(self) -> dict[str, Any]:
        return {**super().drivers, 'loop': self.loop}

    @property
    def machinery(self) -> dict[str, Any]:
        return {**self.drivers, **{name: getattr(self.runner, name) for name in (
            'optim_wrapper', 'message_hub', 'visualizer', 'val_loop')
            if getattr(self.runner, name) is not None}}

    @property
    def steppers(self) -> dict[str, Any]:
        return {**super().steppers,
                **{f'the wrapper.{number}': each for number, each in enumerate(self._wrappers)}}

    @property
    def schedulers(self) -> list[Any]:
        return schedule.flatten(self.runner.param_schedulers)

    @property
    def model(self) -> torch.nn.Module:
        model = self.runner.model
        return model.module if is_model_wrapper(model) else model

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [wrapper.optimizer for wrapper in self._wrappers]

    @property
    def loader(self) -> DataLoader:
        return self.loop.dataloader

    @property
    def val_loaders(self) -> list[Any]:
        return [getattr(self.runner.val_loop, 'dataloader', None)]

    @property
    def max_iters(self) -> int:
        return self.loop.max_iters

    @property
    def max_epochs(self) -> int | None:
        return self.loop.max_epochs if self.by_epoch else None

    @property
    def seed(self) -> int:
        return int(self.runner.seed)

    @property
    def config_text(self) -> str:
        if self._config_text is None:
            # Formatting a config takes up to a second, and RuntimeInfoHook has already done it.
            self._config_text = (self.runner.message_hub.get_info('cfg')
                                 or self.runner.cfg.pretty_text)
        return self._config_text

    @property
    def load_from(self) -> str | None:
        return None if self.state.asked else self.state.path_given

    @property
    def gradients_pending(self) -> bool:
        return any(map(internals.is_accumulating, self._wrappers))

    @property
    def should_stop(self) -> bool:
        return super().should_stop or bool(self.cancellable and self.loop.stop_training)

    def throwaway_backward(self, batch: Any) -> None:
        if self.runner.cfg.get('compile'):
            self.not_exact('with `compile`, the first step on three or more ranks may sum '
                           'gradients in another order')
            return
        if len(self._wrappers) > 1:
            self.not_exact('with several optimizers, the first step on three or more ranks may '
                           'sum gradients in another order')
            return
        # The bare model has no `no_sync`, so this gives autocast and still reduces.
        model: Any = self.model
        with self._wrappers[0].optim_context(model):
            losses = internals.forward_losses(self.wrapped_model,
                                              model.data_preprocessor(batch, True))
        model.parse_losses(losses)[0].backward()

    def _set_counters(self, iteration: int, epoch: int) -> None:
        self._iter_hidden = False
        internals.set_counters(self.loop, iteration, epoch)

    def _validate_now(self) -> None:
        if self.runner.val_loop is not None:
            for metric in getattr(getattr(self.runner.val_loop, 'evaluator', None), 'metrics', ()):
                metric.results.clear()  # of the same pass, if it was stopped in this process
            self.runner.val_loop.run()
        self.validation_pending = False

    def _load(self, stock_load: Callable[[], None]) -> None:
        if self._loaded:
            return
        self._loaded = True
        with self.guard():
            self.emit('on_load')
            if self.resumed:
                pass
            elif self.weight_loader is not None and self.load_from:
                with serving(CheckpointLoader, self.load_from, self.weight_loader(self.load_from)):
                    self.runner.load_checkpoint(self.load_from)  # also after an earlier val()
            elif not (self.resumes_itself and self.state.asked):
                stock_load()
            self.emit('on_weights')

    def _run_loop(self, stock_run: Callable[[], Any]) -> Any:
        try:
            with self.guard():
                cancellable.enter(self.runner, self)
                if not self.started:
                    self._begin()
                model = self.runner.model if self.nothing_to_do else self._train(stock_run)
        except Paused:
            self.set_paused(True)
            return self.runner.model
        self.close()
        return model

    def _begin(self) -> None:
        if not self._loaded:  # a subclass's train() has left this out
            self.runner.load_or_resume()
            self.runner.optim_wrapper.initialize_count_status(
                self.runner.model, self.loop.iter, self.max_iters)
        running = None if self.by_epoch else internals.running_iterator(self.loop)
        restarting = self.batches.restarting = running is not None and (
            self.batches.fresh_workers or self.resumes_itself)
        if restarting and not self.resumes_itself:  # a resume has done this already
            loaders.stop_early_workers(self.loop)
            loaders.rewind_sampler(self.runner)
        self.start()
        for hook in self.hooks if self.nothing_to_do else ():
            if isinstance(hook, CheckpointHook):
                hook.before_train(self.runner)  # or it would fail in a val() that follows
        if not self.by_epoch:
            self._hand_to_loop(self.training_batches(None if restarting else running))

    def _hand_to_loop(self, batches: Any) -> None:
        self._iterator = batches
        internals.set_running_iterator(self.loop, batches)

    def _follow_loop_iterator(self) -> None:
        """Follows a new loader, such as the one that mmagic's PGGAN builds for each scale."""
        iterator = getattr(self.loop, 'dataloader_iterator', None)
        if (internals.running_iterator(self.loop) is not self._iterator and self.resumes_itself
                and internals.is_stock_iterator(iterator)):
            self.loop.dataloader = internals.loader_behind(iterator)
            loaders.stop_early_workers(self.loop)
            self._hand_to_loop(self.follow_replaced_loader())

    def _train(self, stock_run: Callable[[], Any]) -> Any:
        try:
            return stock_run()
        except LeaveLoop:
            self._sync_counters()
        if not self.cancelled:
            self._call_hook('after_train_epoch')
        self.end()
        if self.cancelled:
            self.loop.stop_training = True
        if self._epoch_open:
            # CheckpointHook would label half an epoch as a whole one.
            for hook in self.hooks:
                if not isinstance(hook, CheckpointHook):
                    self.call('after_train_epoch',
                              lambda hook=hook: hook.after_train_epoch(self.runner))  # type: ignore[misc]
        self._call_hook('after_train')
        return self.runner.model

    def _run_iter(self, stock_run_iter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The loop's `enumerate` starts from 0, wherever the epoch does."""
        if args and isinstance(args[0], int):
            args = (self.position.inner_iter, *args[1:])
        return stock_run_iter(*args, **kwargs)

    def _before_fetch(self) -> None:
        if self.state.stop_flag.owed:
            self.state.stop_flag.owed, self.loop.stop_training = False, True
        if self._iter_hidden:
            self._sync_counters()
            if self.complete:
                raise LeaveLoop

    def _call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if self._iter_hidden:
            self._sync_counters()

        def hooks() -> None:
            self.call(fn_name, lambda: self._stock_call_hook(fn_name, **kwargs))

        if fn_name == 'before_save_checkpoint':
            self._before_save(hooks, kwargs['checkpoint'])
        elif fn_name == 'after_load_checkpoint':
            hooks()
            self.state.after_load_hooks(kwargs['checkpoint'])
        elif self.stage is not None or not self.started:
            hooks()
        elif self.paused:
            if fn_name != 'after_run':
                hooks()
        else:
            self._follow(fn_name, hooks, kwargs)
            if self.cancellable and self.loop.stop_training and not self.ended:
                # Left to the loop, the flag would end one rank alone, or only after the epoch.
                self.loop.stop_training, self.runner.should_stop = False, True

    def _follow(self, stage: str, hooks: CallHooks, kwargs: dict[str, Any]) -> None:
        if stage in ('before_train_iter', 'after_train_iter'):
            if self.by_epoch:
                kwargs['batch_idx'] = self.position.inner_iter
            if stage == 'before_train_iter':
                self.begin_step(hooks, kwargs.get('data_batch'))
            else:
                self.end_step(hooks, kwargs.get('outputs'))
                if not self.by_epoch:
                    self._follow_loop_iterator()
        elif stage == 'before_train':
            if not self._epoch_open:
                self.begin_training(hooks)
        elif stage == 'before_train_epoch':
            self.begin_epoch(hooks)
            if not self.by_epoch and self.resumes_itself:  # a hook may have built another one
                if internals.running_iterator(self.loop) is not self._iterator:
                    loaders.stop_early_workers(self.loop)
                self._hand_to_loop(self.training_batches())
            if not self.by_epoch and self.resumes_itself and self.position.iter:
                # Seeing a resumed `iter`, the loop would now load and drop that many batches.
                internals.set_counters(self.loop, 0, 0)
                self._iter_hidden = True
        elif stage == 'after_train_epoch':
            self.end_epoch(hooks)
        elif stage == 'after_train':
            self.end()
            hooks()
        elif stage == 'before_val' and self.step is None:
            self.begin_validation()
            hooks()
        else:
            hooks()
            if stage == 'after_val_epoch':
                self._metrics = kwargs.get('metrics') or {}
            elif stage == 'after_val':
                self.end_validation(self._metrics)

    def _before_save(self, hooks: CallHooks, checkpoint: Checkpoint) -> None:
        hooks()
        if self.state.capturing:
            raise Captured(checkpoint)
        if self.started and not self.state.collecting:
            self.state.stock_saves_are_whole = not holds_objects(checkpoint)
            self.emit('on_stock_save', checkpoint['meta'])
