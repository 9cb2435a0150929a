from __future__ import annotations

import time
from typing import Any

from torch.utils.data import DataLoader

from ..base import arguments, memory, torch_internals, units
from ..base.text import name_some
from ..data.annotations import search, sharing
from ..run.events import Listener
from ..run.protocol import Run


class ShareAnnotationsHook(Listener):
    """Keeps the datasets' large lists and dicts in shared memory, one copy a node.

    Each read of a record gives a fresh copy, so an edit of it does not last.
    """

    def on_setup(self, run: Run) -> None:
        self._dataset: Any = None
        run.batches.fresh_workers = True

    def on_weights(self, run: Run) -> None:
        """Before signals are trapped, so that a job can be ended while it packs."""
        if not run.nothing_to_do:
            self._share(run, [run.loader, *run.val_loaders])

    def on_epoch_ready(self, run: Run) -> None:
        if any(run.ranks.all_gather(run.loader.dataset is not self._dataset)):
            self._share(run, [run.loader])  # a hook has replaced it

    def _share(self, run: Run, loaders: list[Any]) -> None:
        """Every rank enters."""
        self._dataset = run.loader.dataset
        loaders = [loader for loader in loaders if isinstance(loader, DataLoader)]
        began, before = time.monotonic(), memory.held()
        try:
            outcome = sharing.share([loader.dataset for loader in loaders], run.ranks)
        except OSError as error:
            run.warn(f'ShareAnnotationsHook shares nothing, for want of shared memory: {error}.')
            return
        if outcome.shared:
            for loader in loaders:
                torch_internals.drop_persistent_workers(loader)
            run.say(f'ShareAnnotationsHook packed {name_some(outcome.shared)} in '
                    f'{arguments.describe_duration(time.monotonic() - began)}. This rank held '
                    f'{units.size(before)}, and now holds {units.size(memory.held())}; its node '
                    f'has one shared copy of {units.size(outcome.node_bytes)}.')
        elif not outcome.left:
            run.say('ShareAnnotationsHook has nothing to pack: the datasets hold no list or dict '
                    f'of {search.LEAST_RECORDS} records or more.')
        if outcome.left:
            run.warn(f'ShareAnnotationsHook leaves some as they are: {name_some(outcome.left)}.')
