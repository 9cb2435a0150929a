"""Tries a few validation batches before training, and leaves no trace of that."""
from __future__ import annotations

import itertools
import time
import traceback
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..base.devices import gpu_or_none
from ..data.feed import Feed
from ..data.seeding import generator_states, restore_generators
from ..recovery.blame import projects_hooks
from ..run.events import Listener
from ..run.protocol import Run
from . import code
from .adapter import Trial
from .objects import Backup
from .scorer import Scorer


class PrecheckError(RuntimeError):
    """The validation fails on its first batches."""


class Precheck(Listener):
    def __init__(self, scorer: Scorer, batches: int) -> None:
        self._scorer, self._logbook, self._count = scorer, scorer.logbook, batches
        self._second_try = False

    def on_ready(self, run: Run) -> None:
        logbook = self._logbook
        checked = run.ranks.decide(
            lambda: run.resumed and logbook.records.checked == logbook.config_digest)
        if not (checked or run.complete or run.validation_pending):
            self._check(run)

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        if self._second_try and between_steps:
            self._check(run)
            self._second_try = False

    def _check(self, run: Run) -> None:
        trials = [trial for trial in self._scorer.adapter.trials() if _is_indexed(trial.loader)]
        if not trials or any(map(torch.nn.parameter.is_lazy, run.model.parameters())):
            return
        began, phase = time.monotonic(), run.phase
        run.enter_phase('validation')
        failure = next(filter(None, (self._try(run, trial) for trial in trials)), None)
        run.enter_phase(phase)
        if failure is None:
            run.say(f'The first batches of the validation work; checking them took '
                    f'{time.monotonic() - began:.1f} s.')
            self._logbook.records.checked = self._logbook.config_digest
            self._logbook.write()
        elif not self._second_try:
            # A model may make in its first step what its prediction needs.
            self._second_try = True
            run.warn('The check of the validation failed, and is repeated after one iteration: '
                     f'{failure.strip().splitlines()[-1]}')
        elif any(self._scorer.ranks.all_gather(_prepares_validation(run))):
            run.warn('The check of the validation failed. Training goes on, because a hook '
                     f'prepares the real validation, and was not called for the check.\n{failure}')
        else:
            raise PrecheckError(
                f'The validation fails on its first batches {failure}\nSafeValidationHook tried '
                'them now, so that no training is lost. Fix the cause. If the validation can only '
                "work later in the run, add dict(type='mm_trainhooks.SafeValidationHook', "
                'precheck=0) to custom_hooks.')

    def _try(self, run: Run, trial: Trial) -> str | None:
        """Every rank must call. Returns the first failure of any rank."""
        ranks, gpu = self._scorer.ranks, gpu_or_none(run.device)
        generators = generator_states(gpu)
        backup = Backup([run.wrapped_model, trial.loader.batch_sampler, *trial.changes])
        batches, failure = [], None
        try:
            try:
                batches = _load(run, trial.loader, self._count)
            except Exception:
                failure = traceback.format_exc()
            # The forward pass may hold collectives, so all ranks take as many batches.
            batches = batches[:min(ranks.all_gather(len(batches)))]
            try:
                if batches:
                    trial.predict(batches)
            except Exception:
                failure = traceback.format_exc()
        finally:
            backup.restore()
            restore_generators(generators, gpu)
        return next((f'on rank {rank}:\n{each}'
                     for rank, each in enumerate(ranks.all_gather(failure)) if each), None)


def _is_indexed(loader: Any) -> bool:
    return (isinstance(loader, DataLoader) and loader.batch_sampler is not None
            and type(loader).__name__ == 'DataLoader'
            and not isinstance(loader.dataset, IterableDataset))


def _prepares_validation(run: Run) -> bool:
    """Whether a hook may set something up or edit the batches. mmdet's own hook only checks."""
    return any(code.called_from(hook, ['before_val', 'before_val_epoch'])
               or (code.called_from(hook, ['before_val_iter'])
                   and code.uses_arguments_after(hook.before_val_iter, 3))
               for hook in projects_hooks(run) if type(hook).__name__ != 'NumClassCheckHook')


def _load(run: Run, loader: DataLoader, count: int) -> list[Any]:
    """One worker loads them, so that the trainer's dataset and its workers stay as they are."""
    indices = list(map(list, itertools.islice(loader.batch_sampler or (), count)))
    settings: dict[str, Any] = dict(batch_sampler=indices, collate_fn=loader.collate_fn)
    feed = Feed(DataLoader(
        loader.dataset, **settings, num_workers=1, timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
        multiprocessing_context=loader.multiprocessing_context if loader.num_workers else 'fork'),
        lambda: iter(()))
    try:
        return [fetched.batch for fetched in feed.open(shield=run.batches.shield_workers)]
    except Exception:
        if loader.num_workers:
            raise
        return list(DataLoader(loader.dataset, **settings))  # this dataset may not work in a worker
    finally:
        feed.detach()
