"""What the runners "with cancel" of both stacks offer."""
from __future__ import annotations

from typing import Any, Callable

from ..logs.resumer import LogResumer
from ..run.driver import Driver
from ..run.events import Listener
from ..run.protocol import Run
from ..stopping.supervisor import Supervisor


class Cancellation(Listener):
    """What the runners and loops "with cancel" attach. Configs don't name it."""

    def on_setup(self, run: Run) -> None:
        run.cancellable = True
        run.shared(Supervisor)
        run.shared(LogResumer)  # closes the loggers at a suspension


class Cancellable:
    """Set `should_stop` from a hook or any thread, and training ends after this iteration."""

    should_stop = False
    _stepping = False
    _last_run: Driver | None = None

    def stop(self) -> None:
        """End training after the current iteration, with a checkpoint and the closing hooks."""
        self.should_stop = True

    def _one_step(self, train: Callable[[], Any]) -> Any:
        run = self._last_run
        if run is not None and run.closed and run.complete:
            return None
        self._stepping = True
        try:
            train()
        finally:
            self._stepping = False
        assert self._last_run is not None
        outputs, self._last_run.last_outputs = self._last_run.last_outputs, None
        return outputs


def enter(runner: Any, run: Driver) -> None:
    """Call whenever the loop is entered, so that `step()` and `train()` can alternate."""
    if isinstance(runner, Cancellable):
        runner._last_run = run
        run.pause_after_step = runner._stepping
    if run.paused:
        run.set_paused(False)


def paused_run(runner: Any) -> Any:
    run = getattr(runner, '_last_run', None)
    return run if run is not None and run.paused else None
