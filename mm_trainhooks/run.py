"""What a hook knows about a training run, whichever stack drives it."""
from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    NamedTuple,
    NoReturn,
    Sequence,
    TypeVar,
)

import torch
from torch.utils.data import DataLoader

from .ranks import Ranks

if TYPE_CHECKING:
    from .data.cursor import Cursor
    from .data.feed import Fetched
    from .data.seeding import Seeds

T = TypeVar('T')
Checkpoint = Dict[str, Any]


class UnsupportedError(RuntimeError):
    """A runner, loop or loader whose position cannot be followed."""


class ResumeError(RuntimeError):
    """The run cannot go on from its checkpoints."""


class Suspended(SystemExit):
    """The run is saved, and the process should exit with this code."""


class Position(NamedTuple):
    """Finished work: iterations in all, the current epoch from 0, iterations in that epoch."""

    iter: int = 0
    epoch: int = 0
    inner_iter: int = 0

    def __str__(self) -> str:
        return f'iteration {self.iter} (epoch {self.epoch}, batch {self.inner_iter})'


@dataclass
class Step:
    """The iteration under way, from the request for its batch to its last hook."""

    position: Position  # before this step
    batch: Any = None
    indices: Sequence[Any] | None = None  # into the dataset, where known
    outputs: Any = None  # of train_step
    reopened_loader: bool = False  # the pass before ran out, and this batch opens another


class Listener:
    """Takes part in a run. Every rank gets every event, except `on_error`, in this order::

        on_setup, on_prepare, on_load, on_loaded, on_start, [before_train], on_started
          on_epoch_begin, [before_train_epoch], on_epoch_begun
            on_step_begin, [before_train_iter], train_step,
            on_step_outputs, [after_train_iter], on_step_end, on_safe_point
          on_epoch_end, [after_train_epoch], on_epoch_ended
          on_safe_point, on_validation_begin, on_validation_batch..., on_validation_end
        on_end, [after_train], on_close

    Brackets stand for all of the stack's hooks, so priorities play no part.
    """

    def on_setup(self, run: Run) -> None:
        """Ask for shared machinery here. Nothing has been loaded yet."""

    def on_prepare(self, run: Run) -> None: ...
    def on_load(self, run: Run) -> None: ...
    def on_loaded(self, run: Run) -> None: ...
    def on_start(self, run: Run) -> None: ...
    def on_started(self, run: Run) -> None: ...
    def on_epoch_begin(self, run: Run) -> None: ...
    def on_epoch_begun(self, run: Run) -> None: ...
    def on_step_begin(self, run: Run, step: Step) -> None: ...
    def on_step_outputs(self, run: Run, step: Step) -> None: ...
    def on_step_end(self, run: Run, step: Step) -> None: ...

    def on_epoch_end(self, run: Run) -> None:
        """A whole epoch is trained. One that was cancelled halfway sends no such event."""

    def on_epoch_ended(self, run: Run) -> None: ...

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        """The only place to save or stop. Also comes before an epoch and a validation."""

    def on_validation_begin(self, run: Run) -> None: ...

    def on_validation_batch(self, run: Run, more: bool) -> None:
        """Before each batch, and after the last. Ranks may differ in their number of batches."""

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        """On MMCV 1.x only rank 0 has the metrics."""

    def on_phase(self, run: Run, phase: str) -> None:
        """The previous phase is over and `phase` begins; see `Run.enter_phase`."""

    def on_stock_save(self, run: Run, meta: dict[str, Any]) -> None:
        """The stack is about to write a checkpoint with this `meta`. Rank 0 only."""

    def on_end(self, run: Run) -> None:
        """Training is finished or cancelled. A suspension sends no such event."""

    def on_pause(self, run: Run, paused: bool) -> None:
        """`runner.step()` hands control to its caller, or takes it back."""

    def on_error(self, run: Run, error: BaseException) -> None:
        """This rank is going down, perhaps alone: enter no collective."""

    def on_close(self, run: Run) -> None:
        """Release everything. Comes however the run ends, even if `on_start` never did."""


class _Handlers(Dict[str, List[Callable[..., None]]]):
    """For each event, the methods that do something about it."""

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners

    def __missing__(self, event: str) -> list[Callable[..., None]]:
        unhandled = getattr(Listener, event)
        self[event] = [getattr(listener, event) for listener in self._listeners
                       if getattr(type(listener), event) is not unhandled]
        return self[event]


class StackState(ABC):
    """The part of saving and loading that differs between stacks."""

    # MMCV 1.x dumps a resumed checkpoint's meta as JSON, so it must hold no tensor.
    meta_is_json = False
    # Whether the stack's own checkpoints are written once every hook has had its turn.
    stock_saves_are_whole = True
    config_key = 'cfg'
    # Config keys whose change overrides the saved learning rates.
    schedule_keys: tuple[str, ...] = ()
    # Classes beyond tensors and containers that stock checkpoints hold.
    safe_globals: dict[str, Any] = {}

    @abstractmethod
    def collect(self) -> Checkpoint:
        """An ordinary checkpoint, with live tensors. Every rank calls; rank 0's is whole."""

    @abstractmethod
    def stateful(self) -> dict[str, Any]:
        """Everything else with `state_dict` and `load_state_dict`, under stable names."""

    @abstractmethod
    def modules(self) -> dict[str, torch.nn.Module]:
        """The modules whose buffers may differ between ranks."""

    @abstractmethod
    def requested(self) -> tuple[bool, str | None]:
        """Whether the user asked the stack to resume, and from which path."""

    @abstractmethod
    def already_loaded(self) -> Checkpoint | None:
        """The runner's present state, if it is past iteration 0 before training begins."""

    @abstractmethod
    def stock_folders(self) -> dict[Path, list[str]]:
        """Where the stack's own hooks save, with their file name templates."""

    @abstractmethod
    def stock_position(self, checkpoint: Checkpoint) -> tuple[Position, int | None]:
        """The true position of a file that we didn't write, and its epoch length if known."""

    @abstractmethod
    def validation_owed(self, checkpoint: Checkpoint, position: Position) -> bool:
        """Whether a stock file was saved just before a validation."""

    @abstractmethod
    def prepare(self, checkpoint: Checkpoint | None, seed: int) -> bool:
        """Leave the sampler untouched by any draw. True if the data is as `seed` builds it."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint, path: str, position: Position,
                new_schedule: bool) -> bool:
        """Load everything. True if the config's schedule replaced the saved one."""

    @abstractmethod
    def restore_again(self, checkpoint: Checkpoint, optimizer: bool) -> None:
        """Undo what hooks did to the weights on seeing the start of an epoch a second time."""

    @abstractmethod
    def note_latest(self, path: Path) -> None:
        """Point the stack's own tools at this checkpoint."""


class Run(ABC):
    """One launch of a training run, on one rank."""

    stack: str  # 'mmengine' or 'mmcv'
    state: StackState

    def __init__(self, work_dir: Path, logger: logging.Logger, by_epoch: bool) -> None:
        self.work_dir = work_dir
        self.logger = logger
        self.by_epoch = by_epoch
        self.ranks = Ranks()
        self.position = Position()
        self.step: Step | None = None
        self.phase = 'starting'
        self.resumed = False
        # 'failed' or 'suspended', if an earlier call of train() on this runner ended so.
        self.left_off: str | None = None
        self.validation_pending = False
        self.cancelled = False
        self.nothing_to_do = False
        # Left as they are, these four change nothing about how data is loaded.
        self.cursor: Cursor | None = None
        self.seeds: Seeds | None = None
        self.shield_workers = False
        self.batch_filters: list[Callable[[Iterator[Fetched]], Iterator[Fetched]]] = []
        # Whether a loader that the loop started before any hook ran has to start again.
        self.fresh_workers = False
        # If set, supplies what is loaded for `load_from`.
        self.weight_loader: Callable[[str], Checkpoint] | None = None
        # Whether the loop's own `stop_training` ends training at once, on all ranks.
        self.cancellable = False
        self.listeners: list[Listener] = []
        self._shared: dict[type, Any] = {}
        self._holders: Counter[type] = Counter()
        self._handlers = _Handlers(self.listeners)

    # What each stack provides.

    implementations: dict[type, Callable[[Any], Any]] = {}

    @property
    @abstractmethod
    def model(self) -> torch.nn.Module:
        """Without its DDP wrapper."""

    @property
    @abstractmethod
    def wrapped_model(self) -> torch.nn.Module: ...

    @property
    @abstractmethod
    def optimizers(self) -> list[torch.optim.Optimizer]: ...

    @property
    @abstractmethod
    def loader(self) -> DataLoader: ...

    @property
    @abstractmethod
    def val_loaders(self) -> list[Any]:
        """Not all of them need be DataLoaders."""

    @property
    @abstractmethod
    def hooks(self) -> list[Any]:
        """All of the runner's hooks, ours or not."""

    @property
    @abstractmethod
    def max_iters(self) -> int: ...

    @property
    @abstractmethod
    def max_epochs(self) -> int | None:
        """None when the schedule counts iterations."""

    @property
    @abstractmethod
    def seed(self) -> int: ...

    @property
    @abstractmethod
    def config_text(self) -> str: ...

    @property
    @abstractmethod
    def load_from(self) -> str | None:
        """The initial weights that the user asked for."""

    @property
    @abstractmethod
    def gradients_pending(self) -> bool:
        """Gradients have been accumulated and not yet applied."""

    @property
    @abstractmethod
    def should_stop(self) -> bool: ...

    @property
    @abstractmethod
    def tells_sampler_the_epoch(self) -> bool: ...

    @abstractmethod
    def read_checkpoint(self, path: str, verify: bool = True) -> Checkpoint:
        """Read a file or a URL to the CPU, running no code."""

    @abstractmethod
    def throwaway_backward(self, batch: Any) -> None:
        """Forward and backward through the DDP wrapper, with no update and no hook."""

    @abstractmethod
    def replay_missed_switches(self) -> None:
        """Fire known hooks that act in one epoch only, if the run resumed past it."""

    @abstractmethod
    def cancel(self) -> NoReturn:
        """From a safe point: leave the loop, and run the closing hooks."""

    @abstractmethod
    def flush_logs(self) -> None: ...

    # What all stacks share.

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    @property
    def complete(self) -> bool:
        if self.max_epochs is not None:
            return self.position.iter >= self.max_iters or self.position.epoch >= self.max_epochs
        return self.position.iter >= self.max_iters

    def shared(self, kind: Callable[..., T]) -> T:
        """This run's one instance of `kind`, built as `kind(run)` on first use."""
        assert isinstance(kind, type)
        if kind not in self._shared:
            self._shared[kind] = instance = self.implementations.get(kind, kind)(self)
            if isinstance(instance, Listener):
                self.listen(instance)
        self._holders[kind] += 1
        return self._shared[kind]

    def release(self, kind: type[Listener]) -> None:
        """Undo one call of `shared`. A listener that nobody else has asked for is closed."""
        self._holders[kind] -= 1
        if not self._holders[kind]:
            listener = self._shared.pop(kind)
            self.unlisten(listener)
            listener.on_close(self)

    def find(self, kind: type[T]) -> T | None:
        return self._shared.get(kind)

    def listen(self, listener: Listener) -> None:
        self.listeners.append(listener)
        self._handlers = _Handlers(self.listeners)

    def unlisten(self, listener: Listener) -> None:
        self.listeners = [other for other in self.listeners if other is not listener]
        self._handlers = _Handlers(self.listeners)

    def emit(self, event: str, *args: Any) -> None:
        for handler in self._handlers[event]:
            handler(self, *args)

    def enter_phase(self, phase: str) -> None:
        """One of `data`, `hooks`, `step`, `validation`, `saving`, `paused`, or a part of `step`."""
        self.phase = phase
        for handler in self._handlers['on_phase']:  # `emit`, less a call: a step has nine phases
            handler(self, phase)

    def say(self, message: str, level: int = logging.INFO) -> None:
        """Log a decision that all ranks share, once."""
        if self.ranks.is_main:
            # Not as an argument to '%s': MMEngine shows each warning's template only once.
            self.logger.log(level, message)

    def warn(self, message: str) -> None:
        self.say(message, logging.WARNING)
