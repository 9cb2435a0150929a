"""What W&B, MLflow and ClearML have alike."""
from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, Mapping

from ..base.patching import Patches
from ..base.text import describe_error
from ..run.protocol import Run
from .async_sender import AsyncSender
from .sent_rows import IsHeld, SentRow, split


class Client:
    """A tracker's module, with some of its functions replaced."""

    def __init__(self, module: Any, replaced: dict[str, Callable[..., Any]]) -> None:
        self.__module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__module, name)


class Tracker(ABC):
    """Stands between the stack's back end or hook and the tracker's own client. Rank 0 only."""

    name: str
    extra_seconds = 0  # that it needs to close, even when all is well

    def __init__(self, run: Run, module: Any, ids: dict[str, str], key: str) -> None:
        """The run's id is kept in `ids[key]`."""
        self._run, self._module, self._ids, self._key = run, module, ids, key
        self.sender = AsyncSender(run, self.name,
                               'The next launch sends the last rows from the JSON log. ')
        self.patches = Patches()
        self._is_ours = False  # and not a run that the user has chosen
        self._repeats: dict[int, list[SentRow]] = {}

    def attempt(self, join: Callable[[], Any]) -> bool:
        """Whether `join` worked. If not, the caller opens the tracker as the stack would."""
        try:
            join()
        except Exception as error:
            self._say_not_joined(describe_error(error))
            return False
        return True

    def _say_not_joined(self, reason: str) -> None:
        self._run.warn(f'{self.name} could not go on with the run {self._ids.get(self._key)}, so '
                       f'this launch opens a new one. {reason}')

    def intercept(self, owner: Any, attribute: str) -> None:
        """`owner` keeps the tracker's module under this name. Call once the run is open."""
        self.patches.set(owner, attribute, Client(self._module, self._replaced()))

    def _replaced(self) -> dict[str, Callable[..., Any]]:
        """The functions that are called during training, in forms that use the sender."""
        return {}

    def catch_up(self, read_tail: Callable[[IsHeld], list[SentRow]], undone: list[SentRow]) -> None:
        """Sends the rows of the JSON log that never arrived, ahead of all new ones.

        `undone` has the rows past the checkpoint, which this launch is going to log again.
        """
        def send() -> None:
            is_held = self._look()
            if is_held is None:
                return
            for row in split(undone, is_held)[0]:
                self._repeats.setdefault(self._step_of(row), []).append(row)
            lacking = split(read_tail(is_held), is_held)[1]
            if lacking:
                self._run.say(f'Sending {self.name} {len(lacking)} row(s) of the JSON log that it '
                              'does not have.')
            for row in lacking:
                self._write(row.values, self._step_of(row))
                self.sender.note_move()

        self.sender.send(send)

    def _is_repeat(self, values: Mapping[str, Any], step: int) -> bool:
        """Whether an earlier launch has sent the same results for this step. For the sender."""
        return any(row.results and row.matches(values.get) for row in self._repeats.get(step, ()))

    def _step_of(self, row: SentRow) -> int:
        return row.iteration if row.step is None else row.step

    @abstractmethod
    def _look(self) -> IsHeld | None:
        """Asks the tracker what it has. None if it cannot tell, or the user has begun a new run."""

    @abstractmethod
    def _write(self, values: Mapping[str, Any], step: int) -> None:
        """Runs in the sender's thread."""

    @abstractmethod
    def suspend(self) -> None:
        """Waits for nothing."""

    def fail(self) -> None:
        """Waits for nothing."""
