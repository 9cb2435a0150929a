"""Numbers on their way to the stack's logs and back ends."""
from abc import ABC, abstractmethod


class ScalarLog(ABC):
    @abstractmethod
    def record(self, name: str, value: float) -> None:
        """Log a value of this iteration beside the losses. Call before `on_step_end`."""
