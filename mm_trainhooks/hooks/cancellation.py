from __future__ import annotations

from ..lifecycle.supervisor import Supervisor
from ..run import Listener, Run


class Cancellation(Listener):
    """What the runners and loops "with cancel" attach. Configs don't name it."""

    def on_setup(self, run: Run) -> None:
        run.cancellable = True
        run.shared(Supervisor)
