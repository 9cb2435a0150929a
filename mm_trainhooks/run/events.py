"""Where a run stands, and the events that it sends."""
from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Sequence


class Position(NamedTuple):
    """Finished work: iterations in all, the current epoch from 0, iterations in that epoch."""

    iter: int = 0
    epoch: int = 0
    inner_iter: int = 0

    def __str__(self) -> str:
        """Names the last finished iteration, and counts from 1 as the stack's log does."""
        if self.inner_iter:
            return f'iteration {self.iter} (epoch {self.epoch + 1}, batch {self.inner_iter})'
        return f'iteration {self.iter}' + (f' (end of epoch {self.epoch})' if self.epoch else '')

    def advanced(self) -> Position:
        """Returns the position after one more iteration."""
        return Position(self.iter + 1, self.epoch, self.inner_iter + 1)


@dataclass
class Step:
    """The iteration under way, from the request for its batch to its last hook."""

    position: Position  # before this step
    batch: Any = None
    indices: Sequence[Any] | None = None  # into the dataset, where known
    outputs: Any = None  # of train_step
    passed_over: bool = False  # hooks get their turn, but nothing is trained
    reopened_loader: bool = False  # the pass before ran out, and this batch opens another


class Listener:
    """Takes part in a run. Every rank gets every event, except `on_error`, in this order::

        on_setup, on_prepare, on_load, on_weights, on_start, [before_train], on_ready
          on_epoch_begin, [before_train_epoch], on_epoch_ready
            on_step_begin, [before_train_iter], train_step,
            on_step_outputs, [after_train_iter], on_step_end, on_safe_point
          on_epoch_end, [after_train_epoch], on_between_epochs
          on_safe_point, on_validation_begin, on_validation_batch..., on_validation_end
        on_before_end, on_end, [after_train], on_close

    Brackets stand for all of the stack's hooks, so priorities play no part. `run` is a `Run`.

    Within an event, listeners come in the order in which they joined: the config's hooks, then
    shared machinery, each piece after those that its constructor asks for. `on_close` goes in
    reverse. That matters in three places:

    - In `on_prepare` hooks precede `Resumer`, so a trial checks its folders before they are locked.
    - `Resumer` precedes `Supervisor`, which opens the status only under the lock, and closes it
      before the lock is released.
    - `Reseeder` joins after the hooks, so they draw no random numbers in these events.
    """

    def on_setup(self, run: Any) -> None:
        """Ask for shared machinery here. Nothing has been loaded yet."""

    def on_prepare(self, run: Any) -> None: ...
    def on_load(self, run: Any) -> None: ...
    def on_weights(self, run: Any) -> None: ...
    def on_start(self, run: Any) -> None: ...
    def on_ready(self, run: Any) -> None: ...
    def on_epoch_begin(self, run: Any) -> None: ...
    def on_epoch_ready(self, run: Any) -> None: ...
    def on_step_begin(self, run: Any, step: Step) -> None: ...
    def on_step_outputs(self, run: Any, step: Step) -> None: ...
    def on_step_end(self, run: Any, step: Step) -> None: ...

    def on_epoch_end(self, run: Any) -> None:
        """A whole epoch is trained. One that was cancelled halfway sends no such event."""

    def on_between_epochs(self, run: Any) -> None: ...

    def on_safe_point(self, run: Any, between_steps: bool) -> None:
        """The only place to save or stop. Also comes before an epoch and a validation."""

    def on_validation_begin(self, run: Any) -> None: ...

    def on_validation_batch(self, run: Any, more: bool) -> None:
        """Comes before each batch, and after the last. Ranks may have different numbers of them."""

    def on_validation_end(self, run: Any, metrics: dict[str, Any]) -> None:
        """On MMCV 1.x only rank 0 has the metrics. With `on_scores_deferred`, none has."""

    def on_validation_skipped(self, run: Any, reason: str) -> None:
        """Comes in place of the three events above."""

    def on_scores_deferred(self, run: Any, folder: Path) -> None:
        """This validation's scores come later. Rank 0 may keep files in `folder` until then."""

    def on_late_scores(self, run: Any, metrics: dict[str, Any], folder: Path) -> None:
        """Comes at a safe point, before the next validation. A resume may bring it again."""

    def on_phase(self, run: Any, phase: str) -> None:
        """The previous phase is over and `phase` begins; see `Run.enter_phase`."""

    def on_stock_save(self, run: Any, meta: dict[str, Any]) -> None:
        """The stack is about to write a checkpoint with this `meta`. Rank 0 only."""

    def on_saved(self, run: Any) -> None:
        """A resume checkpoint is on disk. Rank 0 only."""

    def on_before_end(self, run: Any) -> None:
        """Training is over, but the run is not yet saved as ended, and may still be suspended."""

    def on_end(self, run: Any) -> None:
        """Training is finished or cancelled. A suspension sends no such event."""

    def on_suspend(self, run: Any) -> None:
        """The run is saved, and the process is about to exit, to go on in a later launch."""

    def on_pause(self, run: Any, paused: bool) -> None:
        """`runner.step()` hands control to its caller, or takes it back."""

    def on_error(self, run: Any, error: BaseException) -> None:
        """This rank is going down, perhaps alone: enter no collective."""

    def on_close(self, run: Any) -> None:
        """Release everything. Comes however the run ends, even if `on_start` never did."""


class Handlers(Dict[str, List[Callable[..., None]]]):
    """For each event, the methods that do something about it."""

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners

    def __missing__(self, event: str) -> list[Callable[..., None]]:
        unhandled = getattr(Listener, event)
        self[event] = [getattr(listener, event) for listener in self._listeners
                       if getattr(type(listener), event) is not unhandled]
        return self[event]
