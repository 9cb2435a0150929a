"""What trials need of MMEngine."""
from __future__ import annotations

from typing import Any

from mmengine.config import Config, DictAction
from mmengine.registry import HOOKS
from mmengine.utils import import_modules_from_strings

from ...trials.profile import ProfileTrial
from ...trials.replay.replayer import Replayer
from ...trials.trial import Plan
from ...trials.trial_config import TRIAL_HOOK
from ..registration import adapt
from . import dumps, internals
from .hook import EngineHook
from .run import EngineRun
from .verifier import EngineVerifier

__all__ = ['DictAction']


def load(plan: Plan, options: dict[str, Any]) -> dict[str, Any]:
    loaded = Config.fromfile(plan.config, import_custom_modules=False)
    loaded.merge_from_dict(options)
    cfg = internals.settings_of(loaded)
    # MMEngine leaves this out for a pure-Python config, which the trial config is.
    import_modules_from_strings(**(cfg.get('custom_imports') or {'imports': None}))
    return dumps.with_classes(cfg) if plan.task == 'replay' else cfg


def isolate(cfg: dict[str, Any], plan: Plan) -> None:
    if cfg.get('resume'):
        cfg.update(resume=False, load_from=None)
    if cfg.get('visualizer'):  # or each launch would open a run on W&B or MLflow
        cfg['visualizer']['vis_backends'] = [{'type': 'LocalVisBackend'}]
    if plan.task == 'replay':
        cfg.update(load_from=None, compile=False, log_level='WARNING',
                   randomness={**(cfg.get('randomness') or {}), 'seed': plan.details['seed']})
    if plan.task == 'profile':
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    if plan.task != 'verify':
        cfg['default_hooks'] = {**(cfg.get('default_hooks') or {}), 'checkpoint': None}


def register(task: str) -> None:
    hook = {'replay': EngineReplayer, 'verify': EngineVerifier, 'profile': ProfileTrial}[task]
    HOOKS.register_module(TRIAL_HOOK, force=True, module=adapt(hook, EngineHook, __name__))


class EngineReplayer(Replayer):
    def begin_epoch(self, run: EngineRun) -> None:
        internals.set_counters(run.loop, run.position.iter, run.position.epoch)
        run.replay_missed_switches()
        run.runner.call_hook('before_train_epoch')
        run.runner.model.train()

    def loss_scalers(self, run: EngineRun) -> list[Any]:
        return [getattr(wrapper, 'loss_scaler', None)
                for wrapper in internals.wrappers(run.runner.optim_wrapper)]

    def train_on(self, run: EngineRun, batch: Any) -> None:
        internals.set_counters(run.loop, run.position.iter, run.position.epoch)
        run.loop.run_iter(*([run.position.inner_iter] if run.by_epoch else []), batch)
