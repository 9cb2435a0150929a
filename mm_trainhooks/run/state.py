"""What a stack has to supply for saving and loading."""
from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Dict

import torch

from .events import Position

Checkpoint = Dict[str, Any]


class StackState(ABC):
    """The part of saving and loading that differs between stacks."""

    # MMCV 1.x dumps a resumed checkpoint's meta as JSON, so it must hold no tensor.
    meta_is_json = False
    # Whether the stack's own checkpoints are written once every hook has had its turn.
    stock_saves_are_whole = True
    # Whether the stack itself resumes before it calls any hook, so that hooks count on that.
    resumes_before_hooks = False
    config_key = 'cfg'
    # Config keys whose change overrides the saved learning rates.
    schedule_keys: tuple[str, ...] = ()
    # Whether the user asked the stack to resume, and from which path.
    requested: tuple[bool, str | None]
    # Where the stack's own hooks save, with their file name templates.
    stock_folders: dict[Path, list[str]]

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
    def already_loaded(self) -> Checkpoint | None:
        """The runner's present state, if it is past iteration 0 before training begins."""

    @abstractmethod
    def stock_position(self, checkpoint: Checkpoint) -> tuple[Position, int | None]:
        """The true position of a file that we didn't write, and its epoch length if known."""

    @abstractmethod
    def validation_owed(self, checkpoint: Checkpoint, position: Position) -> bool:
        """Whether a stock file was saved just before a validation."""

    def validation_due(self, position: Position) -> bool:
        """Whether this launch's config has one there. True if the stack decides that by itself."""
        return True

    @abstractmethod
    def prepare(self, checkpoint: Checkpoint | None, seed: int) -> bool:
        """Leave the sampler untouched by any draw. True if the data is as `seed` builds it."""

    def restore_progress(self, checkpoint: Checkpoint, position: Position) -> None:
        """What hooks read as they set up, ahead of `restore`."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint, path: str, position: Position,
                new_schedule: bool) -> bool:
        """Load everything. True if the config's schedule replaced the saved one."""

    def live_weights(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns the weights that training goes on with, in a file that is not loaded yet."""
        return checkpoint['state_dict']

    @abstractmethod
    def restore_weights(self, checkpoint: Checkpoint) -> None:
        """Undoes what hooks have done to the weights since `restore`."""

    @abstractmethod
    def restore_optimizers(self, checkpoint: Checkpoint) -> None:
        """The same, with their schedulers."""

    @abstractmethod
    def note_latest(self, path: Path) -> None:
        """Point the stack's own tools at this checkpoint."""
