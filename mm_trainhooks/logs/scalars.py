"""Numbers on their way to the stack's logs and back ends."""
from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from typing import Any, Mapping, Sequence

import numpy as np
import torch

from ..run.protocol import Run

_USUAL_INTERVAL = 50


def as_number(value: Any) -> float | None:
    """An array or tensor counts as its mean, as it does for both stacks' losses."""
    if isinstance(value, torch.Tensor):
        return float(value.detach() if value.numel() == 1 else value.detach().float().mean())
    if isinstance(value, np.ndarray):
        return float(value.mean())
    return float(value) if isinstance(value, numbers.Real) else None


def numbers_of_heads(value: Any) -> list[float]:
    """Empty unless `value` is a list with a number for each task head."""
    parts = list(map(as_number, value)) if isinstance(value, (list, tuple)) else []
    return [] if None in parts else parts  # type: ignore[return-value]


class ScalarLog(ABC):
    # Where the means of an epoch are written.
    epoch_tag = 'train/{}'

    def __init__(self, run: Run, intervals: Sequence[int]) -> None:
        self._run = run
        self._interval = min(intervals, default=_USUAL_INTERVAL)

    def is_due(self, iteration: int, inner_iter: int) -> bool:
        """Whether the stack logs once this much is trained, or an epoch ends there."""
        if self._run.by_epoch:
            return inner_iter % self._interval == 0 or inner_iter == len(self._run.loader)
        return iteration % self._interval == 0

    @abstractmethod
    def record(self, name: str, value: float) -> None:
        """Log a value of this iteration beside the losses. Call before `on_step_end`."""

    @abstractmethod
    def record_seldom(self, name: str, value: float) -> None:
        """Records a value that comes too seldom to be averaged with the one before."""

    @abstractmethod
    def latest(self, name: str) -> float | None:
        """What was last logged for training under this name. Never waits for a device."""

    @abstractmethod
    def logged(self, outputs: Any) -> Mapping[str, Any]:
        """The part of `train_step`'s outputs that the stack logs."""

    @abstractmethod
    def correct(self, outputs: Any, name: str, value: float) -> None:
        """From `on_step_outputs`: give the stack's loggers this in place of what was returned."""

    @abstractmethod
    def write(self, scalars: dict[str, float], iteration: int) -> None:
        """From `on_step_outputs`: send these tags as they are to TensorBoard, W&B and the like."""
