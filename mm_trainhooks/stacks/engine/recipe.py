"""What a config of MMEngine asks of training."""
from __future__ import annotations

import re
from typing import Any

from mmengine.runner import checkpoint

from ...sanity.recipe import Recipe, Stage, setting_in
from . import internals


def _stage(scheduler: Any) -> Stage:
    """A subclass from another package may follow any curve, so it counts as 'other'."""
    name, begin, end = type(scheduler).__name__, scheduler.begin, scheduler.end
    stock = type(scheduler).__module__.startswith('mmengine.')
    curve = re.sub('(LR|ParamScheduler)$', '', name) if stock else ''
    kind, first_change = 'other', begin
    if curve == 'CosineAnnealing':
        rises = ((scheduler.eta_min_ratio or 0) > 1
                 or (scheduler.eta_min or 0) > max(scheduler.base_values))
        kind = 'warm-up' if rises else 'decay'
        end = begin + scheduler.T_max
    elif curve == 'Linear':
        kind = 'warm-up' if scheduler.start_factor < scheduler.end_factor else (
            'decay' if scheduler.start_factor > scheduler.end_factor else 'other')
    elif curve == 'Poly':
        kind = 'decay'
    elif curve == 'OneCycle':
        kind, end = 'decay', begin + scheduler.total_steps
    elif curve == 'MultiStep' and scheduler.milestones and scheduler.gamma < 1:
        milestones = sorted(begin + each for each in scheduler.milestones)
        kind, first_change = 'steps', milestones[0]
        end = max((each for each in milestones if each < end), default=milestones[-1])
    return Stage(name, kind, scheduler.by_epoch, end, first_change, scheduler.end)


class EngineRecipe(Recipe):
    optimizer_key = 'optim_wrapper'
    accumulation_setting = 'optim_wrapper.accumulative_counts={}'
    own_seed_setting = 'set randomness.diff_rank_seed=True'

    def setting(self, key: str) -> Any:
        return self._run.runner.cfg.get(key)

    def _accumulation(self) -> int:
        return max(map(internals.accumulation, internals.wrappers(self._run.runner.optim_wrapper)))

    def accumulation_in(self, config_text: str) -> int:
        return (setting_in(config_text, self.optimizer_key) or {}).get('accumulative_counts', 1)

    @property
    def schedules(self) -> list[list[Stage]]:
        given = self._run.runner.param_schedulers
        return [[_stage(each) for each in group if getattr(each, 'param_name', None) == 'lr']
                for group in (given.values() if isinstance(given, dict) else [given or ()])]

    def _model_zoo(self, function: str) -> dict[str, str]:
        return getattr(checkpoint, function)()
