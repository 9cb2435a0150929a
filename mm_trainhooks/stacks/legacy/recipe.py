"""What a config of MMCV 1.x asks of training."""
from __future__ import annotations

import math
from typing import Any

from ...base.patching import class_names
from ...sanity.recipe import Recipe, Stage, setting_in
from . import parts


def _stages(hook: Any) -> list[Stage]:
    """Most policies stretch themselves over the whole run, and so count as 'other'."""
    name, stages = type(hook).__name__, []
    if hook.warmup is not None:
        stages.append(Stage('The warm-up', 'warm-up', hook.warmup_by_epoch,
                            hook.warmup_epochs if hook.warmup_by_epoch else hook.warmup_iters))
    if name == 'StepLrUpdaterHook' and isinstance(hook.step, list) and hook.step and hook.gamma < 1:
        stages.append(Stage(name, 'steps', hook.by_epoch, max(hook.step), min(hook.step)))
    elif name == 'OneCycleLrUpdaterHook' and hasattr(hook, 'total_steps'):
        stages.append(Stage(name, 'decay', False, hook.total_steps))
    elif name != 'FixedLrUpdaterHook':
        stages.append(Stage(name, 'other', hook.by_epoch, math.inf))
    return stages


class LegacyRecipe(Recipe):
    optimizer_key = 'optimizer'
    accumulation_setting = ("optimizer_config = dict(type='GradientCumulativeOptimizerHook', "
                            'cumulative_iters={})')
    own_seed_setting = 'seed each rank differently (--diff-seed)'

    def setting(self, key: str) -> Any:
        # mmseg's and mmcls's scripts give the config to CheckpointHook only.
        texts = [self._run.config_text, *(
            (hook.args.get('meta') or {}).get('config') for hook in self._run.hooks
            if isinstance(hook, parts.CheckpointHook))]
        return setting_in(next(filter(None, texts), ''), key)

    def _accumulation(self) -> int:
        return next((hook.cumulative_iters for hook in self._run.hooks
                     if hasattr(hook, 'cumulative_iters')), 1)

    def accumulation_in(self, config_text: str) -> int:
        return (setting_in(config_text, 'optimizer_config') or {}).get('cumulative_iters', 1)

    @property
    def schedules(self) -> list[list[Stage]]:
        return [[stage for hook in self._run.hooks if 'LrUpdaterHook' in class_names(hook)
                 for stage in _stages(hook)]]

    def _model_zoo(self, function: str) -> dict[str, str]:
        return parts.optional(function, dict)()
