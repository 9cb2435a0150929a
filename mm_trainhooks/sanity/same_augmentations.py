"""Finds workers or ranks that draw the same random numbers while they load samples."""
from __future__ import annotations

import contextlib
import random
import zlib
from collections import defaultdict
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..base import generators
from ..base.contents import digest
from ..base.patching import Patches
from ..base.text import name_some
from ..data import owned_generators
from ..run.events import Step
from ..run.protocol import Run
from .check import FEW_STEPS, Check, Messages
from .recipe import Recipe

_GLOBAL = ("Python's random", 'numpy.random', "torch's generator")
_OWNED = 'a generator that the dataset keeps'
_MOST_GENERATORS, _STEPS = 32, 3
_STREAM, _STATE = range(2)


def _marks(owned: list[Any]) -> np.ndarray:
    """Returns two numbers for each generator: one for its stream, and one for its exact state.

    A Mersenne Twister keeps its table for some hundred draws, so two that were seeded alike
    have the same table even if their samples needed different numbers of draws.
    """
    python, numpy = random.getstate()[1], np.random.get_state()
    marks = np.zeros((_MOST_GENERATORS, 2), 'int64')
    marks[0] = hash(python[:-1]), hash(python)
    marks[1] = zlib.crc32(numpy[1].tobytes())  # type: ignore[index]
    marks[1, _STATE] += numpy[2]  # type: ignore[index]
    marks[2] = zlib.crc32(torch.get_rng_state().numpy().tobytes())
    for row, generator in zip(marks[len(_GLOBAL):], owned):
        kind, state = generators.state_of(generator)
        row[:] = hash(state[1]) if kind == 'python' else int(digest(state)[:15], 16)
    return marks


class _NotingCollate:
    """Runs in a worker. After each of its first two batches, it notes the generators."""

    def __init__(self, collate: Callable[..., Any], table: torch.Tensor) -> None:
        self._collate, self._table, self._calls = collate, table, 0

    def __call__(self, samples: Any) -> Any:
        worker = get_worker_info()
        if self._calls < 2 and worker is not None:
            with contextlib.suppress(Exception):
                self._table[worker.id, self._calls] = torch.from_numpy(
                    _marks([each for _, each in owned_generators.current()]))
            self._calls += 1
        return self._collate(samples)


class WorkerWatch:
    """Watches the workers of the first pass. They may start before the checks are built."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.table: torch.Tensor | None = None  # by worker and batch
        run.batches.while_opening = self._watching

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        run, patches = self._run, Patches()
        loader = run.loader
        # AutoResumeHook gives each sample a seed of its own.
        if self.table is None and not run.batches.seeds and loader.num_workers and (
                loader.num_workers * run.ranks.size > 1):
            with contextlib.suppress(RuntimeError):  # there is no shared memory left
                self.table = torch.zeros(loader.num_workers, 2, _MOST_GENERATORS, 2,
                                         dtype=torch.int64, device='cpu').share_memory_()
                patches.set(loader, 'collate_fn', _NotingCollate(loader.collate_fn, self.table))
        try:
            yield
        finally:
            patches.undo()


class SameAugmentations(Check):
    """A generator counts only if loading draws from it."""

    name = 'same_augmentations'
    on_all_ranks = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        run = self.run
        self.patience = max(FEW_STEPS, 2 * run.loader.num_workers)
        self._in_trainer = not (run.loader.num_workers or run.batches.seeds) and run.ranks.size > 1
        self._before: np.ndarray | None = None
        self._fetches: list[tuple[np.ndarray, np.ndarray]] = []  # the marks before and after

    def on_step_end(self) -> None:
        self._before = _marks([]) if self._in_trainer and len(self._fetches) < _STEPS else None

    def on_validation_begin(self) -> None:
        self._before = None

    def on_step_begin(self, step: Step) -> None:
        # Starting a loader draws a number too.
        if self._before is not None and step.position.inner_iter and not step.reopened_loader:
            self._fetches.append((self._before, _marks([])))

    def report(self) -> Any:
        """Returns (worker, generator, stream) for each generator that loading draws from."""
        table = self.run.shared(WorkerWatch).table
        watched: Any = [] if table is None else [
            (worker, [marks]) for worker, marks in enumerate(table.numpy().copy())
            if marks[:, 0].all() and self.launch.steps]
        if len(self._fetches) == _STEPS:
            watched.append((None, self._fetches))
        return [(worker, row, int(pairs[0][0][row, _STREAM]))
                for worker, pairs in watched for row in range(_MOST_GENERATORS)
                if all(one[row, _STATE] != other[row, _STATE] for one, other in pairs)]

    def judge(self, reports: list[Any]) -> Messages:
        users = defaultdict(list)
        for rank, its in enumerate(reports):
            for worker, row, stream in its:
                users[row, stream].append((rank, worker))
        shared = {key: each for key, each in users.items() if len(each) > 1}
        if not shared:
            return {}
        names = dict.fromkeys(_GLOBAL[row] if row < len(_GLOBAL) else _OWNED for row, _ in shared)
        first = next(iter(shared.values()))
        who = name_some(' of '.join([*[f'worker {worker}'] * (worker is not None),
                                     *[f'rank {rank}'] * (len(reports) > 1)])
                        for rank, worker in first)
        fix = (self.run.shared(Recipe).own_seed_setting if first[0][1] is None else
               'seed it in worker_init_fn from the rank and the worker id')
        return {'augmentations': (
            f'While they load samples, these draw the same numbers from {" and ".join(names)}: '
            f'{who}. So they apply the same augmentations. To fix it, {fix}, or add '
            'AutoResumeHook, which seeds each sample.')}
