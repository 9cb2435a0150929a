"""What a hook knows about a training run, whichever stack drives it."""
from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Callable, NoReturn, TypeVar

import torch
from torch.utils.data import DataLoader

from ..base.patching import Patches, class_names
from ..base.ranks import Ranks
from .batches import Batches
from .events import Handlers, Listener, Position, Step
from .state import Checkpoint, StackState

T = TypeVar('T')


class Run(ABC):
    """One launch of a training run, on one rank."""

    stack: str  # 'mmengine' or 'mmcv'
    runner: Any
    state: StackState

    def __init__(self, work_dir: Path, logger: logging.Logger, by_epoch: bool) -> None:
        self.logger = logger
        self.by_epoch = by_epoch
        self.ranks = Ranks()
        self.work_dir = self.ranks.share(work_dir)  # some scripts give the other ranks another
        self.position = Position()
        self.step: Step | None = None
        self.phase = 'starting'
        self.resumed = False
        # 'failed' or 'suspended', if an earlier call of train() on this runner ended so.
        self.left_off: str | None = None
        self.validation_pending = False
        self.validating = False
        self.cancelled = False
        self.nothing_to_do = False
        self.batches = Batches()
        self.patches = Patches()  # undone when the run closes
        self._said: set[str] = set()
        self.inexact_reasons: list[str] = []  # see `not_exact`
        # Rank 0 writes these to `status.json` with its next update, if the run has that file.
        self.status_fields: dict[str, Any] = {}
        # Whether we, and not the stack, choose the checkpoint and keep the position.
        self.resumes_itself = False
        # If set, supplies what is loaded for `load_from`.
        self.weight_loader: Callable[[str], Checkpoint] | None = None
        # Whether the loop's own `stop_training` ends training at once, on all ranks.
        self.cancellable = False
        # Our machinery's state for checkpoints: by name, what has a `state_dict`.
        self.parts: dict[str, Any] = {}
        self.listeners: list[Listener] = []
        self._shared: dict[type, Any] = {}
        self._handlers = Handlers(self.listeners)

    # What each stack provides.

    implementations: dict[type, Callable[[Any], Any]] = {}

    @property
    @abstractmethod
    def model(self) -> torch.nn.Module:
        """The model without its DDP wrapper."""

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
    def call_as_at(self, hook: Any, stage: str, position: Position) -> None:
        """Call one hook while the runner's counters show another position."""

    def pass_begins(self, number: int, delivered: int) -> None:
        """An iteration-based run goes round its sampler, or resumes in a later round."""

    @abstractmethod
    def cancel(self) -> NoReturn:
        """From a safe point: leave the loop, and run the closing hooks."""

    @abstractmethod
    def flush_logs(self) -> None: ...

    # What all stacks share.

    @property
    def wrapped_model(self) -> torch.nn.Module:
        return self.runner.model

    @property
    def hooks(self) -> list[Any]:
        """All of the runner's hooks, ours or not."""
        return self.runner.hooks

    @property
    def drivers(self) -> dict[str, Any]:
        """The runner and the like, on which a project may keep state, under stable names."""
        return {'runner': self.runner}

    @property
    def machinery(self) -> dict[str, Any]:
        """More objects of the stack that attributes may point to, under stable names."""
        return self.drivers

    @property
    def steppers(self) -> dict[str, Any]:
        """The optimizers and what wraps them, under stable names."""
        return {f'the optimizer.{number}': each for number, each in enumerate(self.optimizers)}

    @property
    def schedulers(self) -> list[Any]:
        """The schedulers that are not hooks."""
        return []

    @property
    def should_stop(self) -> bool:
        return bool(getattr(self.runner, 'should_stop', False))

    @property
    def tells_sampler_the_epoch(self) -> bool:
        return not self.by_epoch or any('DistSamplerSeedHook' in class_names(hook)
                                        for hook in self.hooks)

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
        return self._shared[kind]

    def provide(self, instance: T) -> T:
        """Adds a shared part that takes more than the run to build."""
        self._shared[type(instance)] = instance
        return instance

    def find(self, kind: type[T]) -> T | None:
        return self._shared.get(kind)

    def listen(self, listener: Listener) -> None:
        self.listeners.append(listener)
        self._handlers = Handlers(self.listeners)

    def unlisten(self, listener: Listener) -> None:
        self.listeners = [other for other in self.listeners if other is not listener]
        self._handlers = Handlers(self.listeners)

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

    def not_exact(self, *reasons: str, this_rank_only: bool = False) -> None:
        """Report why a resume may not be bit-exact. Each reason is logged once in a launch."""
        new = [reason for reason in dict.fromkeys(reasons) if reason not in self.inexact_reasons]
        self.inexact_reasons += new
        if new and (this_rank_only or self.ranks.is_main):
            self.logger.warning(f'Not bit-exact: {"; ".join(new)}.')

    def warn_once(self, topic: str, message: str) -> None:
        """Warns once for each topic, on this rank. Any thread may call."""
        if topic not in self._said:
            self._said.add(topic)
            self.logger.warning(message)
