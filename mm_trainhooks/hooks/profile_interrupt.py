from __future__ import annotations

from ..lifecycle.supervisor import Supervisor
from ..run import Listener, Run, Step
from ..stopping.requests import Request
from ..timing.capture import Turns


class ProfileInterrupt(Listener):
    """For ``interrupt=True``: suspends the job once every profiler has had its steps."""

    def __init__(self, run: Run) -> None:
        self._supervisor = run.shared(Supervisor)
        self._turns = run.shared(Turns)
        self._watching = run.ranks.is_main

    def on_step_end(self, run: Run, step: Step) -> None:
        sessions = self._turns.unfinished
        if self._watching and all(session.profiled for session in sessions):
            self._watching = False
            for session in list(sessions):
                session.conclude()
            self._supervisor.requests.add(Request.PAUSE, 'the profile is done, and interrupt=True')
