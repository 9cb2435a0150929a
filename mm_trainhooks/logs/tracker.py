"""What W&B and MLflow have alike."""
from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable

from ..base.patching import Patches
from ..run.protocol import Run
from .courier import Courier


class _Client:
    """A tracker's module, with some of its functions replaced."""

    def __init__(self, module: Any, replaced: dict[str, Callable[..., Any]]) -> None:
        self.__module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__module, name)


class Tracker(ABC):
    """Stands between the stack's back end or hook and the tracker's own client. Rank 0 only."""

    name: str

    def __init__(self, run: Run, module: Any, ids: dict[str, str], key: str) -> None:
        """The run's id is kept in `ids[key]`."""
        self._run, self._module, self._ids, self._key = run, module, ids, key
        self.courier = Courier(run, self.name)
        self.patches = Patches()

    def stand_in(self, owner: Any, attribute: str) -> None:
        """`owner` keeps the tracker's module under this name. Call once the run is open."""
        self.patches.set(owner, attribute, _Client(self._module, self._replaced()))

    @abstractmethod
    def _replaced(self) -> dict[str, Callable[..., Any]]:
        """The functions that are called during training, in forms that use the courier."""

    @abstractmethod
    def suspend(self) -> None:
        """Waits for nothing."""

    def fail(self) -> None:
        """Waits for nothing."""
