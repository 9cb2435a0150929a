"""Skipping a step, which needs to know the stack."""
from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterator

import torch

from ..base.patching import Patches
from ..run.protocol import Run
from ..run.taps import Instead, tap


class NoOutputs(dict):
    """The outputs of a skipped step. Loggers find nothing, and a hook gets a loss of 0."""

    def __missing__(self, key: str) -> Any:
        if key == 'log_vars':
            return NoOutputs()
        return 0 if key == 'num_samples' else torch.zeros((), requires_grad=True)


class Responses(ABC):
    def __init__(self, run: Run) -> None:
        self._run: Any = run
        self._patches = Patches()

    @abstractmethod
    def _leave_out_step(self) -> None:
        """Keep the iteration under way from its forward and backward pass."""

    def _replace(self, target: Any, name: str, result: Callable[[], Any] = lambda: None) -> None:
        tap(self._patches, target, name, lambda *args, **kwargs: Instead(result()))

    @contextlib.contextmanager
    def passing_over(self, hooks: list[Any]) -> Iterator[None]:
        """Around one iteration, in which `hooks` do not get their turn either."""
        run = self._run
        self._leave_out_step()
        for optimizer in run.optimizers:  # a hook of any class may be the one that steps
            self._replace(optimizer, 'step')
        for hook in hooks:
            self._replace(hook, 'before_train_iter')
            self._replace(hook, 'after_train_iter')
        try:
            yield
        finally:
            self._patches.undo()
