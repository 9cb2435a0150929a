"""What trials need of MMCV 1.x."""
from __future__ import annotations

from typing import Any

from ...trials.profile import ProfileTrial
from ...trials.replay.replayer import Replayer
from ...trials.trial import Plan
from ...trials.trial_config import TRIAL_HOOK
from ..registration import adapt
from . import internals
from .hook import LegacyHook
from .parts import HOOKS, Config, DictAction
from .run import LegacyRun
from .verifier import LegacyVerifier

__all__ = ['DictAction']


def load(plan: Plan, options: dict[str, Any]) -> dict[str, Any]:
    loaded = Config.fromfile(plan.config, import_custom_modules=False)
    loaded.merge_from_dict(options)
    return loaded.to_dict()


def isolate(cfg: dict[str, Any], plan: Plan) -> None:
    cfg.update(resume_from=None, auto_resume=False)
    if cfg.get('log_config'):  # or each launch would open a run on W&B or MLflow
        cfg['log_config'] = {**cfg['log_config'], 'hooks': [{'type': 'TextLoggerHook'}]}
    if plan.task == 'replay':
        cfg.update(load_from=None, log_level='WARNING')
    if plan.task != 'verify':
        cfg['checkpoint_config'] = None


def register(task: str) -> None:
    hook = {'replay': LegacyReplayer, 'verify': LegacyVerifier, 'profile': LegacyProfileTrial}[task]
    HOOKS.register_module(TRIAL_HOOK, force=True, module=adapt(hook, LegacyHook, __name__))


def _skip_evaluation(run: LegacyRun) -> None:
    for hook in run.evaluators:
        internals.wrap_evaluation(run.patches, hook, lambda *args: None)


class LegacyProfileTrial(ProfileTrial):
    def on_start(self, run: LegacyRun) -> None:
        _skip_evaluation(run)


class _OneBatch:
    """What IterBasedRunner asks of its IterLoader."""

    def __init__(self, run: LegacyRun, batch: Any) -> None:
        self.epoch = run.position.epoch
        self._loader = run.loader
        self._batch = batch

    def __next__(self) -> Any:
        return self._batch

    def __len__(self) -> int:
        return len(self._loader)


class LegacyReplayer(Replayer):
    def begin_epoch(self, run: LegacyRun) -> None:
        runner = run.runner
        run.count_accumulation_from_start()
        _skip_evaluation(run)
        internals.set_counters(runner, *run.position)
        run.replay_missed_switches()
        runner.model.train()
        runner.mode, runner.data_loader = 'train', run.loader
        runner.call_hook('before_train_epoch' if run.by_epoch else 'before_epoch')

    def loss_scalers(self, run: LegacyRun) -> list[Any]:
        return [getattr(hook, 'loss_scaler', None) for hook in run.hooks]

    def train_on(self, run: LegacyRun, batch: Any) -> None:
        runner = run.runner
        internals.set_counters(runner, *run.position)
        if run.by_epoch:
            runner.data_batch = batch
            runner.call_hook('before_train_iter')
            runner.run_iter(batch, train_mode=True)
            runner.call_hook('after_train_iter')
        else:
            runner.train(_OneBatch(run, batch))
