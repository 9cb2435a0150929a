"""Reads an MMEngine config, applies command-line flags to it, and builds its runner."""
from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Any, Sequence

import torch.distributed as dist
from mmengine.config import Config, DictAction
from mmengine.device import get_device
from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import Runner

from ...base import hook_table
from ..registration import SCOPE

__all__ = ['Config', 'DictAction']


def is_legacy(path: str) -> bool:
    """Its `custom_imports` are left alone, since they would need the other stack."""
    cfg = Config.fromfile(path, import_custom_modules=False)
    return 'train_dataloader' not in cfg and any(
        key in cfg for key in ('runner', 'total_epochs', 'lr_config', 'optimizer_config'))


def load(path: str, options: dict[str, Any] | None = None, work_dir: str | None = None) -> Config:
    cfg = Config.fromfile(path)
    cfg.merge_from_dict(options or {})
    cfg.work_dir = work_dir or cfg.get('work_dir') or os.path.join('work_dirs', Path(path).stem)
    return cfg


def resumes_itself(cfg: Config) -> bool:
    ours = [(name, entry if isinstance(entry, dict) else {}) for name in hook_table.HOOKS
            for entry in cfg.get('custom_hooks') or () if _is_ours(cfg, entry, name)]
    return any(hook_table.HOOKS[name].resumes for name in (*dict(ours), *hook_table.implied(ours)))


def _is_ours(cfg: Config, entry: Any, name: str) -> bool:
    ours = HOOKS.get(f'{SCOPE}.{name}')
    kind = entry.get('type') if isinstance(entry, dict) else type(entry)
    if kind == name:  # a project may have taken the bare name
        kind = HOOKS.children.get(cfg.get('default_scope'), HOOKS).module_dict.get(name) or (
            HOOKS.module_dict.get(name))
    return kind is ours or kind == f'{SCOPE}.{name}'


def append_hooks(cfg: Config, hooks: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """A hook that the config already has stays in its place, and takes the given arguments."""
    entries = list(cfg.get('custom_hooks') or ())
    for name, arguments in hooks:
        present = [entry for entry in entries if _is_ours(cfg, entry, name)]
        if not present:
            entries.append({'type': f'{SCOPE}.{name}', **arguments})
        elif arguments:
            present[0].update(arguments)
    cfg.custom_hooks = entries


def use_amp(cfg: Config) -> None:
    kind = cfg.optim_wrapper.get('type', 'OptimWrapper')
    kind = getattr(kind, '__name__', kind)
    if kind not in ('OptimWrapper', 'AmpOptimWrapper'):
        raise ValueError(f'--amp needs optim_wrapper.type to be OptimWrapper, not {kind}')
    if kind == 'OptimWrapper':
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')


def scale_lr(cfg: Config) -> None:
    if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
        raise ValueError('--auto-scale-lr needs auto_scale_lr.base_batch_size in the config')
    cfg.auto_scale_lr.enable = True


def use_ceph(cfg: Config) -> Config:
    try:
        from mmdet3d.utils import replace_ceph_backend
    except ImportError as error:
        raise ValueError(f'--ceph needs mmdet3d: {error}') from error
    return replace_ceph_backend(cfg)


def _join_on_cpu(cfg: Config) -> None:
    """MMEngine's own set-up selects a CUDA device, whatever the backend."""
    env = os.environ
    if cfg.launcher == 'slurm':
        env.update(RANK=env['SLURM_PROCID'], WORLD_SIZE=env['SLURM_NTASKS'])
        if 'MASTER_ADDR' not in env:
            env['MASTER_ADDR'] = subprocess.check_output(
                ['scontrol', 'show', 'hostnames', env['SLURM_NODELIST']], text=True).split()[0]
    elif cfg.launcher == 'mpi':
        env.update(RANK=env['OMPI_COMM_WORLD_RANK'], WORLD_SIZE=env['OMPI_COMM_WORLD_SIZE'])
    if 'RANK' not in env:
        raise ValueError('--launcher pytorch needs the command to be started by torchrun')
    env.setdefault('MASTER_PORT', '29500')
    dist.init_process_group('gloo')
    cfg.model_wrapper_cfg = {
        'type': 'MMDistributedDataParallel', 'broadcast_buffers': False,
        'find_unused_parameters': cfg.get('find_unused_parameters', False),
        **(cfg.get('model_wrapper_cfg') or {}), 'device_ids': None}


def build_runner(cfg: Config) -> Runner:
    if cfg.get('launcher', 'none') != 'none' and get_device() == 'cpu':
        _join_on_cpu(cfg)
    return RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)
