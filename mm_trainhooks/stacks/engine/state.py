"""MMEngine's checkpoints: what goes in, and how it comes back."""
from __future__ import annotations

import copy
import time
from pathlib import Path
from typing import Any

import mmengine
import torch
from mmengine import fileio
from mmengine.config import ConfigDict
from mmengine.hooks import CheckpointHook, EMAHook
from mmengine.logging import HistoryBuffer
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner
from mmengine.runner.checkpoint import CheckpointLoader, load_state_dict

from ...base import files
from ...base.patching import has_state
from ...checkpoints import live, objects
from ...checkpoints.plain import map_tensors, to_plain
from ...checkpoints.store import Owner
from ...checkpoints.weights import for_stock_loader
from ...run.driver import Driver
from ...run.events import Position
from ...run.state import Checkpoint, StackState
from .. import common
from ..shared_internals import serving
from . import history, internals, loaders, schedule

_HISTORY = f'{HistoryBuffer.__module__}.HistoryBuffer'
SAFE_GLOBALS = {
    _HISTORY: HistoryBuffer,
    **{f'{_HISTORY}.{name}': getattr(HistoryBuffer, name)
       for name in ('min', 'max', 'mean', 'current')},
    f'{ConfigDict.__module__}.ConfigDict': ConfigDict,
    **internals.scheduler_functions(),
}
# Each launch sets these for itself.
_LAUNCH_INFO = ('cfg', 'experiment_name', 'dataset_meta', 'loop_stage', 'mmengine_version')


def read_checkpoint(path: str, verify: bool = True) -> Checkpoint:
    checkpoint = common.read_checkpoint(path, SAFE_GLOBALS, verify, fileio.get)
    hub = checkpoint.get('message_hub')
    if isinstance(hub, dict) and 'log_scalars' in hub:
        hub['log_scalars'] = {key: history.unpack(saved)
                              for key, saved in hub['log_scalars'].items()}
    return checkpoint


def holds_objects(checkpoint: Checkpoint) -> bool:
    """Whether a stock file will hold a pickle that is not safe to load."""
    found: list[Any] = []
    known = ('state_dict', 'ema_state_dict', 'optimizer', 'param_schedulers', 'message_hub')
    to_plain([_runtime_info(checkpoint), [checkpoint[key] for key in checkpoint.keys() - known]],
             lambda keys, value: found.append(value))
    to_plain(checkpoint.get('param_schedulers'),
             lambda keys, value: None if callable(value) else found.append(value))
    return bool(found)


class Captured(BaseException):
    """Carries a checkpoint out of `Runner.save_checkpoint`, before that writes it."""


class _StopFlag:
    """A stock epoch loop heeds `stop_training` only when the epoch is over, perhaps next launch."""

    def __init__(self, run: Driver) -> None:
        self._run = run
        self.owed = False

    def state_dict(self) -> bool:
        loop = self._run.runner.train_loop
        return (self.owed or bool(loop.stop_training)) and not self._run.ended

    def load_state_dict(self, owed: bool) -> None:
        self.owed = owed


class EngineState(StackState):
    schedule_keys = ('param_scheduler', 'optim_wrapper.optimizer', 'optim_wrapper.paramwise_cfg')

    def __init__(self, run: Driver) -> None:
        self._run = run
        self._runner = run.runner
        self.collecting = self.capturing = False
        self._weights: Any = None
        self.stop_flag = _StopFlag(run)
        # Read now: in before_train the hook rewrites its `out_dir`.
        self._stock_hooks = [(hook, common.hook_folder(hook.out_dir, run.work_dir))
                             for hook in run.hooks if isinstance(hook, CheckpointHook)]
        self.asked, self.path_given = internals.load_request(run.runner)
        self.requested = self.asked, self.path_given if self.asked else None
        self.stock_folders = common.by_folder(
            run.work_dir, [(folder, hook.filename_tmpl) for hook, folder in self._stock_hooks])

    def note_latest(self, path: Path) -> None:
        files.write_text(self._run.work_dir / 'last_checkpoint', str(path), durable=True)

    def stateful(self) -> dict[str, Any]:
        runner = self._runner
        owners = common.stateful(runner.hooks, self._run.model)
        owners['stop_training'] = self.stop_flag
        if isinstance(runner.optim_wrapper, OptimWrapperDict):
            owners.update({f'backward_count.{name}': internals.backward_count(wrapper)
                           for name, wrapper in runner.optim_wrapper.items()})
        if has_state(runner.train_loop):
            owners['loop'] = runner.train_loop
        return owners

    def modules(self) -> dict[str, torch.nn.Module]:
        averages = [hook.ema_model for hook in self._runner.hooks if isinstance(hook, EMAHook)]
        return {'model': self._run.model, **{f'ema{n}': ema for n, ema in enumerate(averages)}}

    def collect(self) -> Checkpoint:
        runner = self._runner
        optimizer = runner.optim_wrapper.state_dict()  # a collective, with ZeRO
        if not self._run.ranks.is_main:
            return {}
        self.collecting = True
        try:
            if type(runner).save_checkpoint is Runner.save_checkpoint:
                checkpoint = self._assemble(optimizer)
                runner.call_hook('before_save_checkpoint', checkpoint=checkpoint)
            else:
                checkpoint = self._capture(optimizer)
        finally:
            self.collecting = False
        checkpoint['message_hub'] = self._hub_state()
        return checkpoint

    def _assemble(self, optimizer: Any) -> Checkpoint:
        """What `Runner.save_checkpoint` builds, without its copies and its config formatting."""
        runner = self._runner
        meta = {'epoch': runner.epoch, 'iter': runner.iter, 'cfg': self._run.config_text,
                'seed': runner.seed, 'experiment_name': runner.experiment_name,
                'time': time.strftime('%Y%m%d_%H%M%S'), 'mmengine_version': mmengine.__version__}
        if hasattr(self._run.loader.dataset, 'metainfo'):
            meta['dataset_meta'] = self._run.loader.dataset.metainfo
        checkpoint = {'meta': meta, 'state_dict': self._run.model.state_dict(),
                      'optimizer': optimizer}
        if runner.param_schedulers is not None:
            checkpoint['param_schedulers'] = self._scheduler_states()
        return checkpoint

    def _scheduler_states(self) -> Any:
        schedulers = self._runner.param_schedulers
        if isinstance(schedulers, dict):
            return {name: [each.state_dict() for each in group]
                    for name, group in schedulers.items()}
        return [each.state_dict() for each in schedulers]

    def _capture(self, optimizer: Any) -> Checkpoint:
        """A subclass may add to the checkpoint what its `resume` expects, so let it."""
        self.capturing = True
        try:
            self._runner.save_checkpoint(str(self._run.work_dir), 'unused.pth',
                                         save_optimizer=False)
        except Captured as captured:
            return {**captured.args[0], 'optimizer': optimizer}
        finally:
            self.capturing = False
        self._run.refuse("its runner's save_checkpoint does not call before_save_checkpoint")

    def _hub_state(self) -> dict[str, Any]:
        hub = self._runner.message_hub
        kept = internals.resumed_keys(hub)
        info = {key: value for key, value in hub.runtime_info.items()
                if kept.get(key) and key not in _LAUNCH_INFO}
        common.relocate_paths(info, None)
        scalars = {key: history.pack(buffer) for key, buffer in hub.log_scalars.items()
                   if kept.get(key)}
        return {'log_scalars': scalars, 'runtime_info': info,
                'resumed_keys': dict.fromkeys((*scalars, *info), True)}

    def already_loaded(self) -> Checkpoint | None:
        runner = self._runner
        if not runner.iter:
            return None
        checkpoint = self._assemble(runner.optim_wrapper.state_dict())
        checkpoint['meta']['time'] = None
        return {**checkpoint, 'message_hub': runner.message_hub.state_dict()}

    def stock_position(self, checkpoint: Checkpoint) -> tuple[Position, int | None]:
        iteration, epoch = checkpoint['meta']['iter'], checkpoint['meta'].get('epoch', 0)
        if not self._run.by_epoch:
            return Position(iteration, 0, iteration), None
        info = _runtime_info(checkpoint)
        length = len(self._run.loader)
        if info.get('max_epochs'):
            length = info['max_iters'] // info['max_epochs']
        # After a stock resume in mid-epoch the counters have drifted apart, so the hub, which
        # holds the epoch being trained, tells whether that epoch was over.
        over = info.get('epoch', epoch) < epoch
        inner = 0 if over else min(max(iteration - epoch * length, 0), length)
        return Position(iteration, epoch, inner), length

    def validation_owed(self, checkpoint: Checkpoint, position: Position) -> bool:
        validated = _runtime_info(checkpoint).get('loop_stage') == 'val'
        return not validated and self.validation_due(position)

    def validation_due(self, position: Position) -> bool:
        loop = self._runner.train_loop
        if self._runner.val_loop is None or (self._run.by_epoch and position.inner_iter):
            return False
        internals.set_counters(loop, position.iter, position.epoch)
        internals.refresh_val_interval(loop)
        count, last = ((position.epoch, loop.max_epochs) if self._run.by_epoch
                       else (position.iter, loop.max_iters))
        return count >= max(loop.val_begin, 1) and (count % loop.val_interval == 0 or count == last)

    def prepare(self, checkpoint: Checkpoint | None, seed: int) -> bool:
        runner, run = self._runner, self._run
        if not run.by_epoch:
            loaders.stop_early_workers(runner.train_loop)
        if seed != run.ranks.share(runner.seed):
            run.say(f'Building the training data again, under the seed of this run, {seed}.')
            if loaders.rebuild_under_seed(runner, seed):
                return True
        if not run.by_epoch:
            loaders.rewind_sampler(runner)
        return False

    def restore_progress(self, checkpoint: Checkpoint, position: Position) -> None:
        self._prepare_hub(checkpoint)
        self._runner.message_hub.load_state_dict(checkpoint.pop('message_hub'))
        internals.mark_resuming(self._runner)
        internals.set_counters(self._runner.train_loop, position.iter, position.epoch)

    def after_load_hooks(self, checkpoint: Checkpoint) -> None:
        """They have had their say on what the weights are, and the stack loads them next."""
        if isinstance(checkpoint.get('state_dict'), dict):
            self._weights = checkpoint['state_dict']
            checkpoint['state_dict'] = for_stock_loader(self._run.model, self._weights)

    def restore(self, checkpoint: Checkpoint, path: str, position: Position,
                new_schedule: bool) -> bool:
        runner = self._runner
        schedulers = schedule.flatten(runner.param_schedulers)
        saved = schedule.flatten(checkpoint.get('param_schedulers'))
        new_schedule = new_schedule or schedule.spans(saved) != schedule.spans(
            [scheduler.state_dict() for scheduler in schedulers])
        configured = common.hyperparameters(self._param_groups())
        self._prepare_hub(checkpoint)
        common.drop_config(checkpoint)
        # A copy, because loading pops keys and keeps tensors, and `restore_optimizers` needs them.
        served = {**checkpoint, 'optimizer': map_tensors(checkpoint['optimizer'], torch.clone)}
        served['meta'] = {**checkpoint['meta'], 'seed': runner.seed}  # `prepare` has chosen it
        if schedulers and not new_schedule:
            served['param_schedulers'] = live.filled(checkpoint['param_schedulers'],
                                                     self._scheduler_states)
        internals.mark_resuming(runner)
        self._weights = checkpoint['state_dict']
        with serving(CheckpointLoader, path, served):
            runner.resume(path, resume_param_scheduler=bool(schedulers) and not new_schedule,
                          map_location='cpu')
        checkpoint['state_dict'], self._weights = self._weights, None
        internals.set_counters(runner.train_loop, position.iter, position.epoch)
        if new_schedule:
            resumed = common.hyperparameters(self._param_groups())
            common.set_hyperparameters(self._param_groups(), configured)
            schedule.fast_forward(schedulers, position, len(self._run.loader))
            if schedule.restore_plateaus(schedulers, saved):
                self._run.warn('The learning rate stays as saved, since its past reductions on '
                               'plateaus cannot be replayed.')
                common.set_hyperparameters(self._param_groups(), resumed)
        return new_schedule

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for wrapper in internals.wrappers(self._runner.optim_wrapper)
                for group in wrapper.param_groups]

    def _prepare_hub(self, checkpoint: Checkpoint) -> None:
        hub = checkpoint.setdefault('message_hub', {})
        info = {}
        for key, value in _runtime_info(checkpoint).items():
            try:
                info.update({} if key in _LAUNCH_INFO else {key: objects.build(value)})
            except LookupError as error:
                self._run.not_exact(f'the message hub loses {key!r}, since {error}')
        folders = [folder for _, folder in self._stock_hooks if folder is not None]
        common.relocate_paths(info, folders[0] if folders else self._run.work_dir)
        owner = self._run.find(Owner)
        for hook, folder in self._stock_hooks:
            if owner and folder and 'keep_ckpt_ids' in info:
                # It prunes these as it sets itself up, before `PruningGuard` can step in.
                info['keep_ckpt_ids'] = [
                    step for step in info['keep_ckpt_ids']
                    if owner.may_remove(folder / hook.filename_tmpl.format(step))]
        scalars = hub.get('log_scalars', {})
        hub.update(log_scalars=scalars, runtime_info=info,
                   resumed_keys=dict.fromkeys((*scalars, *info), True))

    def live_weights(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """EMAHook saves its average in their place."""
        live_ones = checkpoint.get('ema_state_dict', {})
        return {**checkpoint['state_dict'], **{
            key[len('module.'):]: live_ones[key] for key in live_ones if key.startswith('module.')}}

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        # If EMAHook is there, it has by now swapped the live weights into `state_dict`.
        model = self._run.model
        load_state_dict(model, for_stock_loader(model, checkpoint['state_dict']))

    def restore_optimizers(self, checkpoint: Checkpoint) -> None:
        self._runner.optim_wrapper.load_state_dict(
            map_tensors(checkpoint['optimizer'], torch.clone))
        for scheduler, state in zip(schedule.flatten(self._runner.param_schedulers),
                                    schedule.flatten(checkpoint.get('param_schedulers'))):
            scheduler.load_state_dict(live.filled(copy.deepcopy(state), scheduler.state_dict))


def _runtime_info(checkpoint: Checkpoint) -> dict[str, Any]:
    hub = checkpoint.get('message_hub')
    return hub.get('runtime_info', {}) if isinstance(hub, dict) else {}
