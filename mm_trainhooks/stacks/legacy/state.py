"""MMCV 1.x's checkpoints: what goes in, and how it comes back."""
from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import Any

import torch

from ...base import files
from ...base.patching import has_state
from ...checkpoints import format
from ...checkpoints.plain import map_tensors
from ...checkpoints.rank_state import Attributes
from ...checkpoints.weights import for_stock_loader
from ...run.driver import Driver
from ...run.events import Position
from ...run.state import Checkpoint, StackState
from .. import common
from . import internals, parts
from .launch import Launch

SAFE_GLOBALS = {f'{parts.ConfigDict.__module__}.ConfigDict': parts.ConfigDict}
# Of one checkpoint, or of one launch; everything else in `meta` is state that hooks keep there.
_NOT_STATE = ('epoch', 'iter', 'inner_iter', 'time', 'seed', 'config', 'env_info', 'exp_name',
              'mmcv_version', 'CLASSES', 'PALETTE', format.KEY)


def read_checkpoint(path: str, verify: bool = True) -> Checkpoint:
    return common.read_checkpoint(path, SAFE_GLOBALS, verify,
                                  lambda url: parts.FileClient.infer_client(uri=url).get(url))


class LegacyState(StackState):
    meta_is_json = True
    stock_saves_are_whole = False  # EMA and evaluation hooks come after CheckpointHook
    resumes_before_hooks = True
    config_key = 'config'
    schedule_keys = ('optimizer', 'lr_config', 'momentum_config', 'runner', 'total_epochs')

    def __init__(self, run: Driver, launch: Launch, evaluators: list[Any]) -> None:
        self._run, self._launch, self._evaluators = run, launch, evaluators
        # For an evaluation inside after_train_iter: which hook it is, and what it left undone.
        self.pending_evaluation: dict[str, Any] | None = None
        self._runner = run.runner
        # Stock removes `latest.pth` and then links it anew, which fails if we come in between.
        self.stock_save_lock = threading.RLock()
        # Read now: in before_run these hooks rewrite their `out_dir`.
        self._stock_hooks = [(hook, common.hook_folder(hook.out_dir, run.work_dir))
                             for hook in run.hooks if isinstance(hook, parts.CheckpointHook)]
        self._best_folder = next((common.hook_folder(hook.out_dir, run.work_dir)
                                  for hook in evaluators if getattr(hook, 'out_dir', None)),
                                 run.work_dir)
        self.requested = launch.resume_from is not None, launch.resume_from
        self.stock_folders = common.by_folder(run.work_dir, [
            *((folder, hook.args.get('filename_tmpl', '')) for hook, folder in self._stock_hooks),
            (self._best_folder, '')])

    def note_latest(self, path: Path) -> None:
        """`latest.pth` is the stock hook's, since stock `resume` needs files from between epochs.

        But without one, mmdet's --auto-resume fails on the name `latest_iter.pth`.
        """
        link = self._run.work_dir / 'latest.pth'
        with self.stock_save_lock:
            if path.parent == link.parent and not link.exists():
                files.replace_link(link, format.LATEST_LINK)

    def stateful(self) -> dict[str, Any]:
        owners = common.stateful(self._run.hooks, self._run.model)
        owners['pending_evaluation'] = Attributes(self, 'pending_evaluation')
        if has_state(self._runner):
            owners['loop'] = self._runner
        return owners

    def modules(self) -> dict[str, torch.nn.Module]:
        return {'model': self._run.model}

    def _optimizers(self) -> dict[str | None, torch.optim.Optimizer]:
        optimizer = self._runner.optimizer
        return optimizer if isinstance(optimizer, dict) else {None: optimizer} if optimizer else {}

    def collect(self) -> Checkpoint:
        run = self._run
        for optimizer in run.optimizers:
            if hasattr(optimizer, 'consolidate_state_dict'):
                optimizer.consolidate_state_dict()  # ZeRO's collective
        if not run.ranks.is_main:
            return {}
        meta: dict[str, Any] = {}
        for hook, _ in self._stock_hooks:
            meta.update(hook.args.get('meta') or {})
        meta.update(self._runner.meta or {})
        meta.update(epoch=self._runner.epoch, iter=self._runner.iter, time=time.asctime(),
                    mmcv_version=parts.VERSION, hook_msgs=dict(meta.get('hook_msgs', {})))
        common.relocate_paths(meta['hook_msgs'], None)
        if getattr(run.model, 'CLASSES', None) is not None:
            meta['CLASSES'] = run.model.CLASSES
        states = {name: optimizer.state_dict() for name, optimizer in self._optimizers().items()}
        return {'meta': meta, 'state_dict': run.model.state_dict(),
                'optimizer': states.get(None, states)}

    def already_loaded(self) -> Checkpoint | None:
        if not self._runner.iter:
            return None
        checkpoint = self.collect()
        checkpoint = self._run.ranks.share(checkpoint and map_tensors(checkpoint, torch.Tensor.cpu))
        checkpoint['meta']['time'] = None
        return checkpoint

    def stock_position(self, checkpoint: Checkpoint) -> tuple[Position, int | None]:
        meta = checkpoint['meta']
        iteration, epoch, length = meta['iter'], meta.get('epoch', 0), len(self._run.loader)
        # Files written inside an iteration don't count that iteration yet.
        if not self._run.by_epoch:
            return Position(iteration + 1, 0, iteration + 1), None
        if 'inner_iter' in meta and format.KEY not in meta:  # other tools' latest_iter.pth
            inner = meta['inner_iter']
            return (Position(iteration + 1, epoch, inner + 1),
                    (iteration - inner) // epoch if epoch else None)
        # A stock file names the epoch that is under way as if it were over.
        inner = iteration + 1 - (epoch - 1) * length
        saves_mid_epoch = any(not hook.by_epoch for hook, _ in self._stock_hooks)
        if epoch and 0 < inner <= length and (saves_mid_epoch or iteration % epoch):
            return Position(iteration + 1, epoch - 1, inner), length
        return Position(iteration, epoch, 0), iteration // epoch if epoch else None

    def validation_owed(self, checkpoint: Checkpoint, position: Position) -> bool:
        return False

    def prepare(self, checkpoint: Checkpoint | None, seed: int) -> bool:
        """Hooks read `meta` and the counters in before_run, which comes before the weights."""
        self._launch.resume_taken_over = True
        if checkpoint is None:
            return False
        runner, saved = self._runner, checkpoint['meta']
        if runner.meta is None:
            runner.meta = {}
        runner.meta.pop(format.KEY, None)
        runner.meta.update({key: value for key, value in saved.items() if key not in _NOT_STATE},
                           seed=seed if runner.meta.get('seed') is not None else None)
        common.relocate_paths(runner.meta.setdefault('hook_msgs', {}), self._best_folder)
        stamp = format.ResumeMeta.of(saved, 'the checkpoint')
        position = stamp.position if stamp else self.stock_position(checkpoint)[0]
        internals.set_counters(runner, position.iter, position.epoch)
        return False

    def restore(self, checkpoint: Checkpoint, path: str, position: Position,
                new_schedule: bool) -> bool:
        groups = [group for optimizer in self._run.optimizers for group in optimizer.param_groups]
        configured = common.hyperparameters(groups)
        self.restore_weights(checkpoint)
        self.restore_optimizers(checkpoint)
        if new_schedule:  # the updater hooks compute everything else from the counters
            common.set_hyperparameters([group for optimizer in self._run.optimizers
                                        for group in optimizer.param_groups], configured)
        internals.set_counters(self._runner, position.iter, position.epoch)
        for hook in self._evaluators:
            hook.initial_flag = False  # with `start` set, it would evaluate again at once
        return new_schedule

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        model = self._run.model
        parts.load_state_dict(model, for_stock_loader(model, checkpoint['state_dict']),
                              logger=self._run.logger)

    def restore_optimizers(self, checkpoint: Checkpoint) -> None:
        for name, each in self._optimizers().items():
            saved = checkpoint['optimizer'] if name is None else checkpoint['optimizer'][name]
            each.load_state_dict(map_tensors(saved, torch.clone))  # or it would keep the tensors
