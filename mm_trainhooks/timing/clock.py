"""Times the phases of each step, and books all of a launch's wall time."""
from __future__ import annotations

from collections import defaultdict, deque
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch

from ..base import torch_internals
from ..base.devices import on_accelerator
from ..run.events import Listener, Step
from ..run.probe import StepProbe
from ..run.protocol import Run
from . import phases
from .timeline import DeviceTimeline


class TimedStep(NamedTuple):
    iteration: int  # completed, with this step
    samples: int
    opens_epoch: bool  # so its wait for data includes the start of the workers
    seconds: dict[str, float]
    notes: dict[str, float]


class Totals:
    def __init__(self) -> None:
        self.steps = self.samples = 0
        self.epoch_start_wait = 0.0
        self.seconds: dict[str, float] = defaultdict(float)

    def add(self, step: TimedStep) -> None:
        self.steps += 1
        self.samples += step.samples
        if step.opens_epoch:
            self.epoch_start_wait += step.seconds.get('data', 0)
        totals = self.seconds
        for phase, seconds in step.seconds.items():
            totals[phase] += seconds

    def since(self, earlier: Totals) -> Totals:
        """Given empty totals, a copy."""
        rest = Totals()
        rest.steps, rest.samples = self.steps - earlier.steps, self.samples - earlier.samples
        rest.epoch_start_wait = self.epoch_start_wait - earlier.epoch_start_wait
        if rest.steps:
            rest.seconds.update({phase: seconds - earlier.seconds.get(phase, 0)
                                 for phase, seconds in self.seconds.items()})
        return rest

    @property
    def means(self) -> dict[str, float]:
        return {phase: self.seconds[phase] / self.steps
                for phase in phases.STEP if phase in self.seconds}


def batch_size(run: Run, step: Step) -> int:
    if step.indices is not None and run.loader.batch_sampler is not None:
        return len(step.indices)
    return run.loader.batch_size or getattr(run.loader.batch_sampler, 'batch_size', 1)


class Laps:
    def __init__(self, totals: Totals) -> None:
        self._totals, self._before = totals, Totals()

    def take(self) -> Totals:
        """What has been added since the last call."""
        lap, self._before = self._totals.since(self._before), self._totals.since(Totals())
        return lap


class PhaseClock(Listener):
    """A step lasts from the end of the one before to its last hook, less all that is not training.

    `readers` get each step that counts; on CUDA a little later, when the device has got there.
    """

    def __init__(self, run: Run) -> None:
        run.shared(StepProbe).hold(self)
        self.warmup = 1
        self.profiled = False  # set by a profiler, for the step under way
        self.readers: list[Callable[[TimedStep], None]] = []
        self.take_notes: Callable[[], dict[str, float]] = dict  # as each step ends on the host
        self.totals = Totals()
        self.wall: dict[str, float] = defaultdict(float)
        self.steps_seen = 0
        self.first_batch = 0.0  # the seconds that this launch waited for it
        # Of earlier launches: seconds of `phases.RECURRING`, and iterations.
        self.earlier_overhead, self.earlier_steps = 0.0, 0
        self._phase, self._since = 'starting', perf_counter()
        self._seconds: dict[str, float] = {}
        self._outside: str | None = 'starting'  # where hooks are booked, if not in a step
        self._timeline: DeviceTimeline | None = None
        self._unread: deque[TimedStep] = deque()
        self._handles: list[Any] = []
        self._attached = False

    def _attach(self, run: Run) -> None:
        self._attached = True
        if on_accelerator(run.device):
            self._timeline = DeviceTimeline(run.device)
        if run.ranks.size > 1:
            # The first and the last, so that one has a gradient even if the other is unused.
            trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
            self._handles = [parameter.register_hook(self._gradient_arrives)
                             for parameter in trained[:1] + trained[1:][-1:]]

    def _gradient_arrives(self, gradient: torch.Tensor) -> None:
        if self._phase == 'sync':
            self._enter('backward')  # what ended was a nested pass, of activation checkpointing
        if self._phase == 'backward':
            torch_internals.when_gradients_are_computed(self._gradients_computed)

    def _gradients_computed(self) -> None:
        if self._phase == 'backward':
            self._enter('sync')

    def _enter(self, phase: str) -> None:
        now, over = perf_counter(), self._phase
        if over in phases.STEP:
            self._seconds[over] = self._seconds.get(over, 0.0) + now - self._since
        else:
            self.wall[over] += now - self._since
        self._phase, self._since = phase, now
        if self._timeline is not None and phase != over:
            self._timeline.mark(phase)

    def on_phase(self, run: Run, phase: str) -> None:
        if phase == 'data':
            self._outside = None
            if not self._attached:
                self._attach(run)
        elif phase == 'hooks' and self._outside is not None:
            phase = self._outside
        self._enter(phase)

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._outside = None  # a loop of the user's may have fetched its batch unseen

    def on_stock_save(self, run: Run, meta: dict[str, Any]) -> None:
        if self._phase in ('hooks', 'between_epochs'):
            self._enter('saving')

    def on_epoch_end(self, run: Run) -> None:
        self._outside = 'between_epochs'
        self._enter('between_epochs')

    def on_between_epochs(self, run: Run) -> None:
        self._enter('between_epochs')

    def on_step_end(self, run: Run, step: Step) -> None:
        self._enter('hooks')
        seconds, self._seconds = self._seconds, {}
        self.steps_seen += 1
        if self.steps_seen == 1:
            self.first_batch = seconds.get('data', 0)
        kind = ('starting' if self.steps_seen <= self.warmup
                else 'profiling' if self.profiled else 'training')
        self.profiled = False
        self.wall[kind] += sum(seconds.values())
        timed = TimedStep(run.position.iter, batch_size(run, step),
                          step.position.inner_iter == 0 or step.reopened_loader, seconds,
                          self.take_notes())
        if self._timeline is None:
            if kind == 'training':
                self._deliver(timed)
            return
        self._timeline.end_step(keep=kind == 'training')
        if kind == 'training':
            self._unread.append(timed)
        self.catch_up()

    def catch_up(self) -> None:
        """Deliver the steps that the device has finished."""
        for seconds in self._timeline.finished_steps() if self._timeline else ():
            self._deliver(self._unread.popleft()._replace(seconds={
                phase: value for phase, value in seconds.items() if phase in phases.STEP}))

    def _deliver(self, step: TimedStep) -> None:
        self.totals.add(step)
        for reader in self.readers:
            reader(step)

    def wall_so_far(self) -> dict[str, float]:
        wall = dict(self.wall)
        if self._phase not in phases.STEP:
            wall[self._phase] = wall.get(self._phase, 0) + perf_counter() - self._since
        return wall

    def seconds_left(self, steps_left: int) -> float | None:
        """Steps go at this launch's pace; validation and saving as they have over the run."""
        if not self.totals.steps:
            return None
        overhead = self.earlier_overhead + sum(self.wall.get(kind, 0) for kind in phases.RECURRING)
        return steps_left * (sum(self.totals.means.values())
                             + overhead / (self.earlier_steps + self.steps_seen))

    def on_close(self, run: Run) -> None:
        while self._handles:
            self._handles.pop().remove()
