from __future__ import annotations

from ..base import arguments
from ..run.events import Listener
from ..run.protocol import Run
from ..stopping.profile_requests import ProfileInterrupt
from ..timing.profiler import operators
from ..timing.profiler.step_session import Schedule, StepSession


class RuntimeProfilerV2(Listener):
    """Runs ``torch.profiler`` over whole training steps, on a schedule.

    Args:
        interrupt: Suspend the job after the last cycle.
        wait: Steps at the start of a cycle in which nothing is profiled.
        warmup: Steps that are profiled and thrown away.
        active: Steps that are recorded.
        repeat: Cycles in each launch, or 0 for no end.
        sort_by: A column of torch's profiler; by default device time, else CPU time.
        row_limit: Rows of a table, or -1 for all.
    """

    def __init__(self, interrupt: bool = False, wait: int = 1, warmup: int = 1, active: int = 10,
                 repeat: int = 1, sort_by: str | None = None, row_limit: int = 30) -> None:
        self.interrupt = arguments.flag('interrupt', interrupt)
        self.wait = arguments.whole_number('wait', wait, least=0)
        self.warmup = arguments.whole_number('warmup', warmup, least=0)
        self.active = arguments.whole_number('active', active)
        self.repeat = arguments.whole_number('repeat', repeat, least=0)
        if self.interrupt and not self.repeat:
            raise ValueError('repeat=0 profiles without end, so interrupt=True would never act; '
                             'give a number of cycles')
        self.sort_by = operators.sort_key(sort_by)
        self.row_limit = arguments.whole_number('row_limit', row_limit, least=-1)

    def on_setup(self, run: Run) -> None:
        StepSession(run, Schedule(self.wait, self.warmup, self.active, self.repeat), self.sort_by,
                    self.row_limit)
        if self.interrupt:
            run.shared(ProfileInterrupt)
