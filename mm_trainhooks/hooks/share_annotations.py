from __future__ import annotations

import time
from typing import Any, Sequence

from torch.utils.data import DataLoader

from ..base import arguments, memory, torch_internals, units
from ..base.text import name_some
from ..data.annotations import loans, search, sharing
from ..run.events import Listener
from ..run.protocol import Run
from .prefetch import PrefetchHook


def _names(exclude: Any) -> tuple[str, ...]:
    """One string may hold several names, as when it was copied from the log."""
    given = exclude if isinstance(exclude, (list, tuple, set)) else [exclude]
    example = 'NuScenesDataset.data_infos'
    texts = (arguments.text('exclude', each, example) for each in given if exclude is not None)
    return tuple(name.strip() for text in texts for name in text.split(',') if name.strip())


class ShareAnnotationsHook(Listener):
    """Keeps the datasets' large lists and dicts in shared memory, one copy a node.

    Edits of the tables and of their records last, as they do without the hook.

    Args:
        exclude: Tables to leave as they are, named as the log names them. The name of an object
            stands for all tables that it holds.
    """

    def __init__(self, exclude: str | Sequence[str] = ()) -> None:
        self.exclude = _names(exclude)

    def on_setup(self, run: Run) -> None:
        self._dataset: Any = None
        run.batches.fresh_workers = True

    def on_weights(self, run: Run) -> None:
        """Runs before signals are trapped, so that a job can be ended while it packs."""
        if not run.nothing_to_do:
            self._share(run, [run.loader, *run.val_loaders], first=True)

    def on_epoch_ready(self, run: Run) -> None:
        if any(run.ranks.all_gather(run.loader.dataset is not self._dataset)):
            self._share(run, [run.loader])  # a hook has replaced it
        loans.take_back_all()

    def _share(self, run: Run, loaders: list[Any], first: bool = False) -> None:
        """Every rank enters."""
        self._dataset = run.loader.dataset
        loaders = [loader for loader in loaders if isinstance(loader, DataLoader)]
        began, before = time.monotonic(), memory.held()
        ahead = max((hook.depth for hook in run.hooks if isinstance(hook, PrefetchHook)), default=0)
        try:
            outcome = sharing.share([loader.dataset for loader in loaders], run.ranks, self.exclude,
                                    loaders, ahead)
        except OSError as error:
            run.warn(f'ShareAnnotationsHook shares nothing, for lack of shared memory: {error}.')
            return
        if outcome.shared:
            for loader in loaders:
                torch_internals.drop_persistent_workers(loader)
            run.say(f'ShareAnnotationsHook packed {name_some(outcome.shared)} in '
                    f'{arguments.describe_duration(time.monotonic() - began)}. This rank held '
                    f'{units.size(before)}, and now holds {units.size(memory.held())}; its node '
                    f'has one shared copy of {units.size(outcome.node_bytes)}.')
        elif not outcome.left and not outcome.excluded:
            run.say('ShareAnnotationsHook has nothing to pack: the datasets hold no list or dict '
                    f'of {search.LEAST_RECORDS} records or more.')
        if outcome.excluded:
            run.say(f'ShareAnnotationsHook leaves out {name_some(outcome.excluded)}, as `exclude` '
                    'asks.')
        if outcome.unknown and first:
            run.warn(f'ShareAnnotationsHook found no table for {name_some(outcome.unknown)} in '
                     '`exclude`. Give the names that this log uses.')
        if outcome.left:
            run.warn(f'ShareAnnotationsHook leaves some as they are: {name_some(outcome.left)}.')
        if outcome.shared and outcome.unmeasured:
            run.warn('ShareAnnotationsHook could not measure the loading of samples, because '
                     f'{outcome.unmeasured}. If loading is now slower, put the tables that a '
                     'sample reads very often in `exclude`.')
