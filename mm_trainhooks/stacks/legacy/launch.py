"""What an MMCV 1.x trainer hands its runner, piece by piece, before training begins."""
from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Sequence

from ...checkpoints.reading import read_meta
from ...run import ResumeError
from . import internals
from .parts import BaseRunner, IterBasedRunner


class Launch:
    def __init__(self, runner: BaseRunner) -> None:
        self._runner = runner
        self.load_from: str | None = None
        self.resume_from: str | None = None
        self.stock_resume: Callable[[], None] | None = None
        self.resume_taken_over = False
        self.loaders: Sequence[Any] = ()
        self.workflow: Sequence[tuple[str, int]] = ()
        self.limit = 0

    def ask_to_resume(self, path: str, stock_resume: Callable[[], None]) -> None:
        self.resume_from, self.stock_resume = path, stock_resume
        with contextlib.suppress(ResumeError, KeyError):  # the caller may look at the counters
            meta = read_meta(Path(path))
            internals.set_counters(self._runner, meta['iter'], meta['epoch'])

    def begin(self, loaders: Sequence[Any], workflow: Sequence[tuple[str, int]],
              args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        runner = self._runner
        self.loaders, self.workflow = loaders, workflow
        name = 'max_iters' if isinstance(runner, IterBasedRunner) else 'max_epochs'
        given = args[0] if args else kwargs.get(name)
        self.limit = getattr(runner, name) if given is None else given
        if self.limit is None:
            raise ValueError(f'{type(runner).__name__} needs {name}')
        if self.resume_from is not None:
            internals.set_counters(runner, 0, 0)
        # EMA hooks take the path themselves, and resume in their before_run.
        self.resume_from = next((hook.checkpoint for hook in runner.hooks
                                 if 'EMA' in type(hook).__name__
                                 and isinstance(getattr(hook, 'checkpoint', None), str)),
                                self.resume_from)

    def used(self) -> None:
        self.load_from = self.resume_from = self.stock_resume = None

    def flows(self, mode: str) -> list[tuple[Any, int]]:
        return [(loader, count) for loader, (name, count) in zip(self.loaders, self.workflow)
                if name == mode]

    def calls_done(self, trained: int) -> list[str]:
        """The calls that the current round of the workflow made up to this many of `train`."""
        left = trained % sum(count for _, count in self.flows('train'))
        calls: list[str] = []
        for mode, count in self.workflow:
            if mode == 'train':
                calls += [mode] * min(count, left)
                if left < count:
                    break
                left -= count
            elif trained:
                calls += [mode] * count
        return calls if 'train' in calls else []
