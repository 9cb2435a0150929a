"""Every name that we take from MMCV 1.x. The other files of this adapter import them from here.

Some projects ship a cut-down copy of MMCV, which keeps these names in other modules or lacks them.
"""
from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any, Callable, NoReturn

import torch

from ...base.patching import Patches
from ...run import UnsupportedError
from ..shared_internals import is_served

_PACKAGES = ('runner', 'parallel', 'utils', 'fileio')


def _refuse(reason: str) -> NoReturn:
    spec = importlib.util.find_spec('mmcv')
    raise UnsupportedError(f'mm_trainhooks cannot follow the copy of MMCV at '
                           f'{spec and spec.origin}: {reason}.')


def _namespaces() -> list[dict[str, Any]]:
    """Gives the namespaces of all that the runner imports, a package before its modules."""
    try:
        importlib.import_module('mmcv.runner')
    except ImportError as error:
        _refuse(f'mmcv.runner cannot be imported ({error})')
    return [vars(sys.modules[name]) for package in _PACKAGES for name in sorted(sys.modules)
            if name.split('.')[:2] == ['mmcv', package]]


_NAMESPACES = _namespaces()


def optional(name: str, otherwise: Any = None) -> Any:
    return next((names[name] for names in _NAMESPACES if name in names), otherwise)


def needed(name: str) -> Any:
    found = optional(name)
    if found is None:
        _refuse(f'it has no {name}')
    return found


def class_or_absent(name: str) -> Any:
    """If the copy lacks the class, one of which nothing is an instance."""
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _refuse(f'it has no {name}, which {type(self).__name__} needs')

    return optional(name) or type(name, (), {'__init__': __init__})


class _NoCheckpointLoader:
    """Serves a copy whose `load_checkpoint` calls `torch.load` itself; see `with_served_files`."""

    @staticmethod
    def _get_checkpoint_loader(path: str) -> Any: ...


def _load_state_dict(module: torch.nn.Module, state: Any, logger: Any = None) -> None:
    module.load_state_dict(state, strict=False)


VERSION = getattr(sys.modules['mmcv'], '__version__', 'unknown')
HOOKS = needed('HOOKS')
RUNNERS = needed('RUNNERS')
BaseRunner = needed('BaseRunner')
CheckpointHook = needed('CheckpointHook')
Config = needed('Config')
ConfigDict = needed('ConfigDict')
DictAction = needed('DictAction')
EpochBasedRunner = needed('EpochBasedRunner')
FileClient = needed('FileClient')
Hook = needed('Hook')
LoggerHook = needed('LoggerHook')
OptimizerHook = needed('OptimizerHook')
is_module_wrapper = needed('is_module_wrapper')

RUNNER_BUILDERS = optional('RUNNER_BUILDERS')
CheckpointLoader = optional('CheckpointLoader', _NoCheckpointLoader)
IterBasedRunner = class_or_absent('IterBasedRunner')
IterLoader = class_or_absent('IterLoader')
WandbLoggerHook = class_or_absent('WandbLoggerHook')
load_state_dict = optional('load_state_dict', _load_state_dict)

for _member in ('register_hook', 'call_hook', 'hooks', 'iter', 'epoch', 'inner_iter', 'max_epochs',
                'run', 'run_iter', 'train', 'val', 'resume', 'load_checkpoint', 'save_checkpoint'):
    if not hasattr(EpochBasedRunner, _member):
        _refuse(f'its EpochBasedRunner has no {_member}')


def with_served_files(load_checkpoint: Callable[..., Any], path: str, *args: Any,
                      **kwargs: Any) -> Any:
    """Makes `serving` reach a runner's `load_checkpoint` that asks no `CheckpointLoader`."""
    patches = Patches()
    if CheckpointLoader is _NoCheckpointLoader and is_served(CheckpointLoader, path):
        patches.set(torch, 'load', CheckpointLoader._get_checkpoint_loader(path))
    try:
        return load_checkpoint(path, *args, **kwargs)
    finally:
        patches.undo()
