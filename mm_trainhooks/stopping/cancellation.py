from __future__ import annotations

from ..run.events import Listener
from ..run.protocol import Run
from .supervisor import Supervisor


class Cancellation(Listener):
    """What the runners and loops "with cancel" attach. Configs don't name it."""

    def on_setup(self, run: Run) -> None:
        run.cancellable = True
        run.shared(Supervisor)
