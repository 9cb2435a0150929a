"""Builds a runner that trains a config for a few profiled steps, and leaves no other trace."""
from __future__ import annotations

from pathlib import Path

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, ProfilerHook
from mmengine.runner import Runner

from ... import hooks
from ...hooks.profile_on_request import ProfileAndExit
from .. import outputs
from ..registration import adapt
from . import configs
from .hook import EngineHook

# These would resume from the real run, write beside it, need validation, or profile as well.
_LEFT_OUT = (CheckpointHook, EarlyStoppingHook, ProfilerHook, hooks.AutoResumeHook,
             hooks.SamplerSkipIterationHook, hooks.CheckpointSaver, hooks.IterationTimer,
             hooks.RuntimeProfiler, hooks.RuntimeProfilerV2)


def build_profiled_runner(cfg: configs.Config, work_dir: Path) -> Runner:
    outputs.redirect(cfg, work_dir, [cfg.work_dir])
    cfg.update(launcher='none', resume=False, val_cfg=None, val_dataloader=None, val_evaluator=None)
    if cfg.get('visualizer'):
        cfg.visualizer['vis_backends'] = [{'type': 'LocalVisBackend'}]  # no new run on W&B
        cfg.visualizer.pop('save_dir', None)
    runner = configs.build_runner(cfg)
    timed = any(isinstance(hook, hooks.IterationTimer) for hook in runner.hooks)
    runner.hooks[:] = [hook for hook in runner.hooks if not isinstance(hook, _LEFT_OUT)]
    runner.register_hook(adapt(ProfileAndExit, EngineHook, __name__)(hook_points=timed))
    return runner
