"""The job's side of ``mm-trainhooks profile``. Configs name neither of these."""
from __future__ import annotations

from ..diagnosis.probe import StepProbe
from ..lifecycle.supervisor import Supervisor
from ..run import Listener, Run, Suspended
from ..stopping.requests import Request
from ..timing.clock import PhaseClock
from ..timing.recorder import Recorder
from ..timing.step_session import Schedule, StepSession

_LEAST_TIMED_STEPS = 20
_PROFILED_STEPS = 5
_WARMUP_STEPS = 3
# Workers fill their queue during a slow first step. One that is 15% too slow takes 7 steps to use
# up each batch of that lead, and until then nothing waits for it.
_STEPS_FOR_A_QUEUED_BATCH = 7


def _timed_steps(run: Run) -> int:
    return max(_LEAST_TIMED_STEPS, 4 * run.loader.num_workers)  # workers deliver in bursts


def _survey(run: Run, skip: int = 0) -> StepSession:
    """Steps are first timed without the profiler, whose slowness would hide a slow loader."""
    # No stacks: torch's tracer of Python calls is not safe enough for a job that matters.
    return StepSession(run, Schedule(skip + _timed_steps(run), 1, _PROFILED_STEPS, 1), stacks=False)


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
            self._session = _survey(run)


class ProfileAndExit(Listener):
    """For a config that is run only to be profiled. Nothing is saved."""

    def __init__(self, hook_points: bool) -> None:
        self._hook_points = hook_points

    def on_setup(self, run: Run) -> None:
        queued = run.loader.num_workers * (run.loader.prefetch_factor or 0)
        spare = run.max_iters - _timed_steps(run) - 1 - _PROFILED_STEPS
        warmup = max(_WARMUP_STEPS, min(_STEPS_FOR_A_QUEUED_BATCH * queued, spare))
        run.shared(StepProbe).calls_hook_points |= self._hook_points
        run.shared(PhaseClock).warmup = warmup
        run.shared(Recorder)
        self._session = _survey(run, warmup)

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        if self._session.profiled:
            self._session.conclude()
            raise Suspended(0)
