"""Numbers on their way to the stack's logs and back ends."""
from abc import ABC, abstractmethod


class ScalarLog(ABC):
    @abstractmethod
    def record(self, name: str, value: float) -> None:
        """Log a value of this iteration beside the losses. Call before `on_step_end`."""

    def record_seldom(self, name: str, value: float) -> None:
        """For a value that comes once in many iterations, too old to be averaged with the last."""
        self.record(name, value)
