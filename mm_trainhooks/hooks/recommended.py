from __future__ import annotations

from typing import Sequence

from ..base import hook_table
from ..run.events import Listener
from ..run.protocol import Run


class RecommendedHooks(Listener):
    """Adds the hooks that every long job should have, each with its default arguments.

    They are AutoResumeHook, SafeValidationHook, SanityCheckHook, GradChecker, IterationTimer and
    HangWatchdogHook. To give one of them other arguments, list it in the config as well.

    Args:
        exclude: The names of the hooks to leave out.
    """

    def __init__(self, exclude: str | Sequence[str] | None = ()) -> None:
        self.members = hook_table.recommended(exclude)

    def on_setup(self, run: Run) -> None:
        run.say(f'RecommendedHooks stands for {", ".join(self.members) or "no hook"}.')
