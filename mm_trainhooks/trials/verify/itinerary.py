"""Which parts of a schedule `verify` trains, so that a few iterations lead to its last epoch."""
from __future__ import annotations

from typing import NamedTuple

from ...run.events import Position


class Itinerary(NamedTuple):
    """The opening, a validation, a short stretch, epochs with no batch, and the last epoch.

    The opening is the real run's first iterations. The rest is the tour, in which every epoch
    begins and ends as usual, so that hooks make their switches.
    """

    opening: int
    max_iters: int
    max_epochs: int | None  # None when the schedule counts iterations
    epoch_length: int
    validates: bool
    tour: bool

    @property
    def _half(self) -> int:
        return self.opening // 2

    @property
    def _opening_epoch(self) -> int:
        """The one in which the opening ends."""
        return (self.opening - 1) // self.epoch_length

    @property
    def tours_epochs(self) -> bool:
        return self.tour and self._opening_epoch + 1 < (self.max_epochs or 0)

    @property
    def validates_after_opening(self) -> bool:
        return self.validates and (self.tours_epochs if self.max_epochs else (
            self.tour and self.opening < self.max_iters))

    def batches_in(self, epoch: int) -> int | None:
        """None for as many as it has."""
        if not self.tours_epochs or epoch < self._opening_epoch or epoch + 1 == self.max_epochs:
            return None
        if epoch == self._opening_epoch:
            return self.opening - epoch * self.epoch_length
        return self._half if epoch == self._opening_epoch + 1 else 0

    def stops_at(self, position: Position) -> bool:
        return position.iter == self._half or (
            self._in_last_epoch(position)
            and position.inner_iter == max(min(self._half, self.epoch_length // 2), 1))

    def ends_at(self, position: Position) -> bool:
        if self.tours_epochs:
            return self._in_last_epoch(position) and position.inner_iter >= self.opening
        return position.iter >= self.opening + self._half * self.validates_after_opening

    def _in_last_epoch(self, position: Position) -> bool:
        return self.tours_epochs and position.epoch + 1 == self.max_epochs
