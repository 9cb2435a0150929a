"""Requests that start a profile, and the request to stop after one."""
from __future__ import annotations

from ..run.events import Listener, Step
from ..run.protocol import Run
from ..timing.profiler.capture import Turns
from ..timing.profiler.step_session import StepSession, snapshot
from ..timing.recorder import Recorder
from .requests import Request
from .supervisor import Supervisor


class ProfileOnRequest(Listener):
    """Costs nothing until asked. From then on the launch is timed, as by IterationTimer."""

    def __init__(self, run: Run) -> None:
        self._supervisor = run.shared(Supervisor)
        self._session: StepSession | None = None

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        if not self._supervisor.take(Request.PROFILE):
            return
        recorder = run.shared(Recorder)
        recorder.continues_run = True
        recorder.begin(run, whole=False)
        if self._session is None or self._session.done:
            run.say('Profiling the next steps, as mm-trainhooks profile asked.')
            recorder.note_request()
            self._session = snapshot(run)


class ProfileInterrupt(Listener):
    """With ``interrupt=True``, this suspends the job once every profiler has had its steps."""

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
