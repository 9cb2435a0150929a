"""Every use of a private attribute of MMEngine's visualization back ends, which have no others."""
from __future__ import annotations

import inspect
from typing import Any

from ...base.patching import Patches

WANDB_MODULE, MLFLOW_MODULE = '_wandb', '_mlflow'


def of(visualizer: Any) -> dict[str, Any]:
    """Returns the visualizer's own dict of its back ends, by name."""
    return getattr(visualizer, '_vis_backends', {})


def folder(backend: Any) -> str:
    return str(backend._save_dir)


def is_started(backend: Any) -> bool:
    return getattr(backend, '_env_initialized', False)


def _start(backend: Any, **attributes: Any) -> None:
    patches = Patches()
    for name, value in attributes.items():
        patches.set(backend, name, value)
    try:
        backend._init_env()
    finally:
        patches.undo()
    backend._env_initialized = True


def scalar_file(local: Any) -> str:
    return local.experiment._scalar_save_file


def set_scalar_file(patches: Patches, local: Any, path: str) -> None:
    patches.set(local, '_scalar_save_file', path)


def wandb_arguments(backend: Any) -> dict[str, Any]:
    return {'dir': folder(backend), **(backend._init_kwargs or {})}


def wandb_metrics(backend: Any) -> list[str]:
    """The names of those that the user has defined."""
    return [each if isinstance(each, str) else each.get('name')
            for each in getattr(backend, '_define_metric_cfg', None) or ()]


def start_wandb(backend: Any, arguments: dict[str, Any], config: Any) -> None:
    # `add_config` reads this from the arguments, and a relaunch may change the config.
    given, backend._init_kwargs = backend._init_kwargs, {'allow_val_change': True, **arguments}
    try:
        _start(backend)
        if config:
            backend.add_config(config)
    finally:
        backend._init_kwargs = given or {}


def mlflow_settings(backend: Any) -> tuple[str | None, str | None, dict[str, Any]]:
    """The store, the experiment and the parameters that the user gave."""
    return backend._tracking_uri, backend._exp_name, backend._params or {}


def start_mlflow(backend: Any, store: str | None) -> None:
    """Starts the back end without logging its parameters, which the run may already have."""
    _start(backend, _params=None, _save_dir=store or folder(backend))


def clearml_arguments(backend: Any) -> dict[str, Any]:
    return dict(backend._init_kwargs or {})


def source_file(backend: Any) -> str:
    """Returns the file of the method that opens its tracker."""
    return inspect.getabsfile(backend._init_env)


def start_clearml(backend: Any, arguments: dict[str, Any], config: Any) -> None:
    before = getattr(backend, '_task', None)
    _start(backend, _init_kwargs=arguments)
    if config and backend._task is not before:
        backend.add_config(config)
