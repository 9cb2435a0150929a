"""Spares a relaunch, and each new loader worker, the compiling of numba functions."""
from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Callable

from torch.utils.data import DataLoader

from ..run.events import Listener
from ..run.protocol import Run
from .settings import Settings


class _WorkerInit:
    """A spawned worker inherits nothing."""

    def __init__(self, folder: Path, user_init: Callable[[int], None] | None) -> None:
        self.folder, self.user_init = folder, user_init

    def __call__(self, worker_id: int) -> None:
        from ..data.compiled import store
        store.turn_on(self.folder)
        if self.user_init is not None:
            self.user_init(worker_id)


class NumbaCache(Listener):
    """Does nothing, and imports nothing, unless the project has imported numba."""

    def __init__(self, run: Run) -> None:
        self._folder: Path | None = None
        self._loaders: list[DataLoader] = []

    def on_load(self, run: Run) -> None:
        """Runs before `ShareAnnotationsHook` loads its samples, which may compile something."""
        numba = sys.modules.get('numba')
        if numba is None or numba.config.DISABLE_JIT:
            return
        try:
            from ..data.compiled import store
        except ImportError as error:
            run.warn(f'What numba {numba.__version__} compiles is not kept: {error}.')
            return
        chosen = os.environ.get('NUMBA_CACHE_DIR') or numba.config.CACHE_DIR
        self._folder = (Path(chosen, 'mm_trainhooks') if chosen
                        else run.shared(Settings).folder / 'numba_cache').absolute()
        store.turn_on(self._folder)
        self.on_epoch_ready(run)

    def on_epoch_ready(self, run: Run) -> None:
        """A hook may have replaced the loader."""
        if self._folder is None:
            return
        from ..data.compiled import store
        store.prepare_for_forks(self._folder)
        loaders = [each for each in (run.loader, *run.val_loaders) if isinstance(each, DataLoader)]
        for loader in loaders:
            if loader not in self._loaders:
                run.patches.set(loader, 'worker_init_fn',
                                _WorkerInit(self._folder, loader.worker_init_fn))
        self._loaders = loaders

    def on_close(self, run: Run) -> None:
        if self._folder is not None:
            from ..data.compiled import store
            store.turn_off()
