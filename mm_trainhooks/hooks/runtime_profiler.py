from __future__ import annotations

from ..base import arguments
from ..run.events import Listener
from ..run.protocol import Run
from ..stopping.profile_requests import ProfileInterrupt
from ..timing.profiler import operators
from ..timing.profiler.pass_session import PassSession


class RuntimeProfiler(Listener):
    """Profiles the forward and the backward pass of one training step, each on its own.

    Args:
        forward: Log a table of the forward pass, and write ``forward_trace.json``.
        backward: The same for the backward pass, with ``backward_trace.json``.
        interrupt: Suspend the job afterwards.
        warm_up: Steps of this launch that come first.
        sort_by: A column of torch's profiler; by default device time, else CPU time.
        row_limit: Rows of a table, or -1 for all.
    """

    def __init__(self, forward: bool = True, backward: bool = True, interrupt: bool = False,
                 warm_up: int = 2, sort_by: str | None = None, row_limit: int = 30) -> None:
        self.forward = arguments.flag('forward', forward)
        self.backward = arguments.flag('backward', backward)
        if not forward and not backward:
            raise ValueError('forward=False and backward=False leave nothing to profile; '
                             'set one to True, or remove the hook')
        self.interrupt = arguments.flag('interrupt', interrupt)
        self.warm_up = arguments.whole_number('warm_up', warm_up, least=0)
        self.sort_by = operators.sort_key(sort_by)
        self.row_limit = arguments.whole_number('row_limit', row_limit, least=-1)

    def on_setup(self, run: Run) -> None:
        passes = ['forward'] * self.forward + ['backward'] * self.backward
        PassSession(run, passes, self.warm_up, self.sort_by, self.row_limit)
        if self.interrupt:
            run.shared(ProfileInterrupt)
