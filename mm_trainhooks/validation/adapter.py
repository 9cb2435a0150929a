"""What `SafeValidationHook` needs from a stack."""
from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterable, Iterator, NamedTuple

from ..recovery.blame import projects_hooks
from ..run.metrics import Metric, Scores
from ..run.protocol import Run
from . import code, objects
from .records import Validation


class Trial(NamedTuple):
    """How to try one validation on a few batches."""

    loader: Any
    predict: Callable[[list[Any]], None]
    changes: list[Any]  # the objects beside the model whose state it may change


class OtherBatches:
    """It is like a loader in all but what it yields."""

    def __init__(self, loader: Any, batches: Iterable[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class Adapter(ABC):
    def __init__(self, run: Run) -> None:
        self._run: Any = run
        self._mark_of_training: list[Any] | None = None  # from before the first batch

    def _reader_of_the_metric(self, holders: list[Any], paths: set[str]) -> str | None:
        """Names a hook that may read what a metric leaves in a file or in its own attributes.

        `holders` are the metrics and what holds them, and `paths` are names that lead there.
        """
        for hook in projects_hooks(self._run):
            if any(hook is each for each in holders):
                continue
            if code.may_read_result_files(hook):
                return f'{type(hook).__name__} may read the files of a metric'
            if code.holds_any(hook, holders) or code.names(code.of_hook(hook)) & paths:
                return f'{type(hook).__name__} may read the attributes of a metric'
        return None

    def _mark_training(self) -> list[Any]:
        return objects.mark_of_all([self._run.model, *projects_hooks(self._run)])

    def _prediction_left_no_trace(self, has_losses: bool = False) -> bool:
        """Then a relaunch that skips it trains the same. Every rank must call."""
        return all(self._run.ranks.all_gather(
            not has_losses and self._mark_of_training is not None
            and self._mark_of_training == self._mark_training()))

    @abstractmethod
    def attach(self, scorer: Any) -> None:
        """Has the stack's validations go through the `Scorer`. Every rank must call."""

    @abstractmethod
    def reader_of_scores(self) -> str | None:
        """Names what needs the scores before training goes on, as a clause for the log."""

    @abstractmethod
    def metrics_of(self, validation: Validation) -> list[Metric]: ...

    @abstractmethod
    def as_at(self, validation: Validation) -> ContextManager[None]:
        """In here, the runner's counters are as they were in that validation."""

    @abstractmethod
    def deliver(self, validation: Validation, scores: Scores, folder: Path) -> None:
        """Logs late scores and saves the best checkpoint. It enters no collective."""

    @abstractmethod
    def trials(self) -> list[Trial]:
        """One for each validation that is to come, and that can be tried outside its loop."""

    def warn_of_unknown_key(self, key: str, scores: Scores) -> None:
        self._run.warn(
            f'save_best={key!r} is not among the scores, so no best checkpoint is saved for it. '
            f'Training goes on. The scores are: {", ".join(map(str, scores))}.')
