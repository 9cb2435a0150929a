"""Profiles whole steps on a schedule."""
from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any, NamedTuple

from ...base import files, units
from ...run import UnsupportedError
from ...run.events import Step
from ...run.protocol import Run
from .. import parts, wait_table
from ..clock import PhaseClock, batch_size
from ..phases import DATA_SHARE
from ..recorder import Recorder
from . import model_parts, operators
from .capture import Capture
from .operators import Operators
from .part_timer import PartTimer
from .session import Session
from .transforms import TransformTimer
from .waits import WaitCounter

SURVEY_PROFILED_STEPS = 5
_LEAST_TIMED_STEPS = 20
_OPERATORS_RECORDED = 30
_TRANSFORM_LEAD_STEPS = 16  # how long before the first cycle their timing starts
_TRANSFORM_PATIENCE_SECONDS = 120
_OUTSIDE_A_STEP = ('data', 'validation', 'saving', 'paused')


class Schedule(NamedTuple):
    wait: int
    warmup: int
    active: int
    repeat: int  # 0 for no end


class StepSession(Session):
    """Whole steps on a schedule, and the transforms that feed them.

    A trace ends early at a validation or an epoch's end, and the rest of its steps go into
    another: it would grow with each batch validated, and in each worker forked meanwhile.
    """

    def __init__(self, run: Run, schedule: Schedule, sort_by: str | None = None,
                 row_limit: int = 30, stacks: bool = True) -> None:
        super().__init__(run, sort_by, row_limit, stacks)
        self._schedule = schedule
        self._cycles = 0
        self._wait, self._warmup = schedule.wait, schedule.warmup  # steps to go
        self._steps: list[Operators] = []  # of this cycle's finished traces
        self._traces: list[Path] = []
        self._iterations: list[int] = []  # in the open trace
        self._between_steps = False
        self._timer: TransformTimer | None = None
        self._timing_transforms = run.ranks.is_main
        self._pipeline: dict[str, Any] = {'transforms': {}}
        self._parts: PartTimer | None = None  # of this cycle
        self._counter: WaitCounter | None = None
        self._waits: dict[str, Any] | None = None  # of this cycle
        self._summary: dict[str, Any] | None = None  # of a cycle, until it is written
        self._summarized_at = 0.0
        self._hold_probe(self._wait)

    def on_phase(self, run: Run, phase: str) -> None:
        if self._counter is not None and phase in _OUTSIDE_A_STEP:
            with self._guard():
                self._end_count()
        if self._capture is not None:
            with self._guard():
                self._follow(self._capture, phase)
        if self._timer is not None and phase == 'data':
            self._timer.fetch_begins()

    def _follow(self, capture: Capture, phase: str) -> None:
        if phase in ('validation', 'paused'):
            self._end_trace()
            return
        if self._parts is not None:
            self._parts.leave_phase()
        if phase == 'data':
            self._turn_step()
        capture.label(phase)
        if self._parts is not None and self._iterations and not self._between_steps:
            self._parts.enter_phase(phase)

    def _turn_step(self) -> None:
        if self._between_steps and self._capture is not None:
            self._between_steps = False
            self._capture.next_step()
            self._spoil_timing()

    def on_step_begin(self, run: Run, step: Step) -> None:
        if self.done:
            return
        if self._wait > _TRANSFORM_LEAD_STEPS:
            self._wait -= 1
            return
        with self._guard():
            if self._timer is not None:
                self._timer.fetch_ends(batch_size(run, step))
            elif self._timing_transforms:
                self._time_transforms(run)
            if self._wait:
                self._wait -= 1
                return
            self._turn_step()
            if self._capture is None and not self.profiled and self._turns.free:
                self._write_timings()  # so that every rank's are there before rank 0's profile
                if self._begin_count(run):
                    return
                self._watch_parts(run)
                self._start(self._warmup)
            if self._capture is not None and self._warmup:
                self._warmup -= 1
            elif self._capture is not None:
                self._iterations.append(step.position.iter + 1)

    def _begin_count(self, run: Run) -> bool:
        """Counting slows a step down, so it takes the first of the steps that are thrown away."""
        if (not self._warmup or self._waits is not None or not run.ranks.is_main
                or model_parts.is_compiled(run.wrapped_model) or not self._turns.take(self)):
            return False
        self._warmup -= 1
        self._spoil_timing()
        self._counter = WaitCounter(run)
        return True

    def _end_count(self) -> None:
        counter, self._counter = self._counter, None
        if counter is not None:
            self._turns.release(self)
            counter.stop()
            self._waits = counter.result()
            self._spoil_timing()

    def _watch_parts(self, run: Run) -> None:
        if not run.ranks.is_main:
            return
        if model_parts.is_compiled(run.wrapped_model):
            run.warn_once('parts', 'The parts of a compiled model are not timed.')
            return
        self._parts = self._parts or PartTimer(run)
        self._parts.attach()

    def _time_transforms(self, run: Run) -> None:
        self._timing_transforms = False
        try:
            self._timer = TransformTimer(run.loader)
        except (OSError, UnsupportedError) as error:  # a fork may find no memory
            run.warn(f'The pipeline could not be timed: {error}.')

    @property
    def profiled(self) -> bool:
        return self.done or 0 < self._schedule.repeat <= self._cycles

    def on_step_end(self, run: Run, step: Step) -> None:
        if self.done:
            return
        if self._capture is not None or self._summary is not None or self._counter is not None:
            self._close_step(run)
        if not self.done:
            self._hold_probe(self._wait)

    def _close_step(self, run: Run) -> None:
        with self._guard():
            if self._counter is not None:
                self._end_count()
                self._watch_parts(run)
                self._start(self._warmup + 1)  # so that the next step's wait for data is seen
            self._between_steps = self._capture is not None
            if self._parts is not None:
                self._parts.end_step()
            if len(self._steps) + len(self._iterations) >= self._schedule.active or (
                    run.by_epoch and run.position.inner_iter >= len(run.loader)):
                self._end_trace()
            self._publish(0)

    def on_epoch_end(self, run: Run) -> None:
        with self._guard():
            self._end_trace()

    def _stop(self, path: Path | None) -> list[Operators]:
        steps: list[Operators] = []
        try:
            if self._parts is not None:
                self._parts.leave_phase()  # its label has to end before the profiler does
            steps = super()._stop(path)[:len(self._iterations)]
        finally:
            self._iterations, self._between_steps = [], False
            if self._parts is not None:
                self._parts.detach(steps)
        return list(map(operators.without_parts, steps))

    def _end_trace(self) -> None:
        run, iterations = self._run, self._iterations
        if not iterations:
            self._stop(None)
            return
        # A folder for each, as Holistic Trace Analysis and TensorBoard expect.
        path = (run.work_dir / 'profile' / f'iter_{iterations[0]:010d}'
                / f'rank{run.ranks.rank}.pt.trace.json')
        steps = self._stop(path)
        if steps:
            files.write_text(path.with_name(f'rank{run.ranks.rank}.txt'), ''.join(
                f'{self._table(f"Iteration {iteration}", totals)}\n\n'
                for iteration, totals in zip(iterations, steps)))
            self._steps += steps
            self._traces.append(path.parent)
        if len(self._steps) >= self._schedule.active:
            self._end_cycle()

    def _end_cycle(self) -> None:
        run, steps, traces = self._run, self._steps, self._traces
        self._steps, self._traces = [], []
        self._cycles += 1
        self._wait, self._warmup = self._schedule.wait, self._schedule.warmup
        means = operators.mean(steps)
        run.say(f'{self._table(f"Profile per step, over {len(steps)} steps", means)}\n'
                f'Traces, and a table for each step, are in {", ".join(map(str, traces))}.')
        rows, self._parts = self._parts.rows() if self._parts else [], None
        if rows:
            run.say(f'Parts of the model, per step:\n{units.table(parts.table(rows))}')
        waits, self._waits = self._waits, None
        if waits and waits['lines']:
            run.say(wait_table.text(waits))
        key, names = operators.ranked(means, None)
        self._summarized_at = time.monotonic()
        if self._timer is not None:
            clock = run.find(PhaseClock)
            phases = clock.totals.means if clock else {}
            self._timer.finish(search=phases.get('data', 0) > DATA_SHARE * sum(phases.values()))
        self._summary = {
            'iter': run.position.iter, 'steps': len(steps), 'on_device': operators.on_device(means),
            'parts': rows, **({'waits': waits} if waits else {}),
            'traces': [str(trace.relative_to(run.work_dir)) for trace in traces],
            'operators': [{'name': name, 'seconds': means[name][key], 'calls': means[name]['count']}
                          for name in names[:_OPERATORS_RECORDED]]}

    def _publish(self, patience: float) -> None:
        """Writes a cycle's summary, once the transforms have been timed."""
        if self._summary is None:
            return
        if self._timer is not None:
            overdue = time.monotonic() - self._summarized_at > _TRANSFORM_PATIENCE_SECONDS
            if not (overdue or self._timer.ready(patience) or patience):
                return
            result = self._timer.result()
            self._stop_timer()
            if isinstance(result, str):
                self._run.warn(f'The pipeline could not be timed: {result}.')
            else:
                self._pipeline = result
        summary, self._summary = self._summary, None
        self._write_timings()
        self._record({**summary, **self._pipeline})
        if self.profiled:
            self._finish()

    def _write_timings(self) -> None:
        recorder = self._run.find(Recorder)
        if recorder is not None:
            recorder.write()

    def _stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.close()

    def _give_up(self) -> None:
        counter, self._counter = self._counter, None
        if counter is not None:
            with contextlib.suppress(Exception):
                counter.stop()
        super()._give_up()
        self._summary = None
        self._stop_timer()

    def conclude(self, patience: float = _TRANSFORM_PATIENCE_SECONDS) -> None:
        if self.done:
            return
        with self._guard():
            self._end_trace()
            if self._steps:
                self._end_cycle()
            self._publish(patience)
            if not self._cycles:
                self._run.say('The launch ended before the steps that were to be profiled.')
        self._give_up()

    def on_end(self, run: Run) -> None:
        self.conclude()

    def on_close(self, run: Run) -> None:
        self.conclude(patience=0.1)  # a suspended job has little time left


def timed_steps(run: Run) -> int:
    return max(_LEAST_TIMED_STEPS, 4 * run.loader.num_workers)  # workers deliver in bursts


def snapshot(run: Run, skip: int = 0) -> StepSession:
    """Steps are first timed without the profiler, whose slowness would hide a slow loader."""
    # No stacks: torch's tracer of Python calls is not safe enough for a job that matters.
    schedule = Schedule(skip + timed_steps(run), 1, SURVEY_PROFILED_STEPS, 1)
    return StepSession(run, schedule, stacks=False)
