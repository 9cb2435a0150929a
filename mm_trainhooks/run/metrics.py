"""How a stack calls its metrics, for `RecoveryHook`, `SafeValidationHook` and `verify`."""
from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, Dict, NamedTuple

from ..base.patching import Patches
from .protocol import Run

Scores = Dict[str, Any]


class Metric(NamedTuple):
    name: str
    owner: Any  # the object whose method computes the scores
    compute: Callable[[Any], Scores]  # takes the predictions of all ranks; has no collective


class Scoring(ABC):
    """What a stack's guard around a metric asks and tells."""

    @abstractmethod
    def withholds(self, metric: str) -> bool:
        """Whether this validation goes without that score, since it once had to."""

    @abstractmethod
    def note(self, metric: str, error: Exception) -> None:
        """It is called on the rank where the metric raised."""


class Metrics(ABC):
    def __init__(self, run: Run) -> None:
        self._run: Any = run

    @abstractmethod
    def wrap_computation(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        """Routes the computation of scores through `wrapper`, which returns None for no score."""

    @abstractmethod
    def guard(self, scoring: Scoring, patches: Patches) -> None:
        """For one validation: a metric that raises costs only its scores. Every rank must call."""

    @abstractmethod
    def wrap_validation(self, patches: Patches, wrapper: Callable[..., Any]) -> None:
        """Routes each whole validation, with its prediction, through `wrapper`."""
