"""The interface to a scheduler. To support another, subclass `Cluster` and call `register`."""
from __future__ import annotations

from abc import ABC, abstractmethod


class RequeueError(RuntimeError):
    """The job will not be run again; the message says why."""


class UnreachableError(RequeueError):
    """The scheduler cannot be asked from here. Whoever started the job may still be able to."""


class Cluster(ABC):
    name: str

    @classmethod
    @abstractmethod
    def detect(cls) -> Cluster | None:
        """Called on every rank when training starts."""

    def end_time(self) -> float | None:
        """When the scheduler will end this launch, as a Unix time. Rank 0 only.

        Infinity if never. None if that is not known, and then the last answer stands.
        """
        return None

    def check(self) -> None:
        """Raise RequeueError if it is clear from the start that `requeue` will. Rank 0 only."""
        return None

    def wants_stop(self) -> bool:
        """Polled on every rank, every `interval` iterations."""
        return False

    @abstractmethod
    def requeue(self, checkpoint: str | None) -> None:
        """Have the job run again, or raise RequeueError. One rank calls, after the save."""


_kinds: list[type[Cluster]] = []


def register(kind: type[Cluster]) -> None:
    """Later kinds are tried first."""
    _kinds.insert(0, kind)


def detect() -> Cluster | None:
    return next(filter(None, (kind.detect() for kind in _kinds)), None)
