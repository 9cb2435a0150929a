"""The base that makes one of our hooks an MMCV 1.x hook."""
from __future__ import annotations

import functools
import os
from typing import Any, Callable

from ...base.patching import Patches, callers
from ...hooks.checkpoint_loader import CheckpointLoader as WeightLoader
from ...run import UnsupportedError
from .. import cancellable, common
from ..registration import add_recommended, report_clashes
from ..shared_internals import is_served
from .launch import Launch
from .parts import HOOKS, BaseRunner, CheckpointLoader, Hook, with_served_files
from .run import LegacyRun
from .state import read_checkpoint

_ATTACHED = '_mm_trainhooks_attachment'


class LegacyHook(Hook):
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A trainer loads checkpoints, and `run` takes its loaders, before any hook is called.
        # The one earlier contact is this assignment, in `runner.register_hook`.
        if name == 'priority':
            owners = (frame.f_locals.get('self') for frame in callers())
            runner = next((owner for owner in owners if isinstance(owner, BaseRunner)), None)
            if runner is not None:
                attachment_of(runner)

    def before_run(self, runner: Any) -> None:
        attachment = getattr(runner, _ATTACHED, None)
        if attachment is None or not attachment.running:
            raise UnsupportedError(
                f'mm_trainhooks cannot follow {type(runner).__name__}: its hooks must be '
                "registered with an MMCV runner's register_hook, before run() is called.")


def attachment_of(runner: Any) -> Attachment:
    if not hasattr(runner, _ATTACHED):
        setattr(runner, _ATTACHED, Attachment(runner))
    return getattr(runner, _ATTACHED)


class Attachment:
    """Stays with a runner for life, and makes a run of each call of `run`."""

    def __init__(self, runner: BaseRunner) -> None:
        self._runner = runner
        self._launch = Launch(runner)
        self.running = False
        # For `mm-trainhooks run`: the classes of the hooks that `before_training` will add.
        self.coming: list[type] = []
        self.before_training: Callable[[], None] = lambda: None
        patches = Patches()
        patches.wrap(runner, 'load_checkpoint', self._load_checkpoint)
        patches.wrap(runner, 'resume', self._resume)
        patches.wrap(runner, 'run', self._run)
        patches.wrap(runner, 'val', self._val)
        patches.wrap(runner, 'train', self._train)

    def _load_checkpoint(self, original: Callable[..., Any], filename: Any, *args: Any,
                         **kwargs: Any) -> Any:
        path = os.fspath(filename)
        if not self.running and not is_served(CheckpointLoader, path):
            self._launch.load_from = path
            if any(issubclass(kind, WeightLoader)
                   for kind in (*map(type, self._runner.hooks), *self.coming)):
                return {}  # it is loaded in `run`, under other keys
        load = functools.partial(with_served_files, original)
        return common.load_safely(CheckpointLoader, read_checkpoint, load, path, *args, **kwargs)

    def _resume(self, original: Callable[..., Any], checkpoint: Any, *args: Any,
                **kwargs: Any) -> None:
        if not self.running:
            # Put off until `run`, where a newer checkpoint of this run may outrank it.
            self._launch.ask_to_resume(os.fspath(checkpoint),
                                       lambda: original(checkpoint, *args, **kwargs))
        elif not self._launch.resume_taken_over:
            original(checkpoint, *args, **kwargs)

    def _val(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A script that only evaluates never comes to `run`, and needs its weights now."""
        resume = self._launch.stock_resume
        if not self.running and resume is not None:
            resume()
        return original(*args, **kwargs)

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.running:
            raise UnsupportedError(
                f'mm_trainhooks cannot follow {type(self._runner).__name__}: its training loop '
                "was started outside run(). Call runner.run([loader], [('train', 1)]).")
        return original(*args, **kwargs)

    def _run(self, original: Callable[..., Any], data_loaders: Any, workflow: Any, *args: Any,
             **kwargs: Any) -> Any:
        self.running = True
        try:
            run = cancellable.paused_run(self._runner)
            if run is None:
                self.before_training()
                add_recommended(self._runner, HOOKS.get)
                report_clashes(HOOKS, self._runner)
                self._launch.begin(data_loaders, workflow, args, kwargs)
                run = LegacyRun(self._runner, self._launch)
                run.open()
            return run.drive(lambda: original(data_loaders, workflow, *args, **kwargs))
        finally:
            self.running = False
