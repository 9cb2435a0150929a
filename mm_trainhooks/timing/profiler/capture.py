"""One stretch of `torch.profiler`, and the turns that its users take at it."""
from __future__ import annotations

import bisect
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import profiler

from ...base import files, torch_internals
from ...base.devices import on_accelerator
from ...run.protocol import Run
from . import operators
from .old_profiler import OldProfiler
from .operators import Operators

# torch 1.11's profiler crashes the process in two cases: with stacks, as it exports a trace in
# which a backward operator links to its forward one; and now and then as it stops, if gloo has
# been at work. 1.12 is untried, and so treated alike.
FRAGILE = torch.__version__.startswith(('1.11.', '1.12.'))
# Before 1.11 each operator walks the stack, and is charged for it: that outweighs most of them.
HAS_STACKS = not FRAGILE and not torch.__version__.startswith(('1.9.', '1.10.'))
_COLLECTIVE_PATIENCE_SECONDS = 60
_GLOO_GRACE_SECONDS = 0.1


class StacksLostError(RuntimeError):
    """torch's tracer of Python calls has failed.

    It keeps the names of functions that are freed meanwhile, as a module's body is after its
    import; and in 2.1 it sometimes sees more returns than calls.
    """


class Span(NamedTuple):
    """An event on the host. Spans sort in the order in which they began."""

    start: float
    id: int
    end: float
    name: str


class Turns:
    """torch runs one profiler at a time."""

    def __init__(self, run: Run) -> None:
        self.holder: object | None = None
        self.unfinished: set[Any] = set()  # of sessions
        self._run = run

    @property
    def free(self) -> bool:
        return self.holder is None and not torch_internals.profiler_is_running()

    def take(self, user: object) -> bool:
        if not self.free:
            return False
        self.holder = user
        if self._run.ranks.is_main:
            self._warn_of_limits()
        return True

    def _warn_of_limits(self) -> None:
        if not torch.autograd.kineto_available():
            problem = 'was built without its profiler, Kineto'
        elif FRAGILE and self._run.ranks.size > 1:
            problem = 'can crash when its profiler runs on several ranks'
        else:
            return
        self._run.warn_once(
            'profiler',
            f'torch {torch.__version__} {problem}. Profiles come from the older autograd profiler: '
            'they show no GPU kernels, and TensorBoard cannot open their traces. For full profiles '
            'install torch 1.13 or later from pytorch.org.')

    def release(self, user: object) -> None:
        if self.holder is user:
            self.holder = None


class Capture:
    def __init__(self, run: Run, stacks: bool, warmup: int = 0, details: bool = True) -> None:
        """`details` are the shapes of tensors and their memory."""
        self._device, self._ranks = run.device, run.ranks
        self._label: Any = None
        self._running = False
        self._profile: Any
        if FRAGILE and run.ranks.size > 1:
            self._profile = OldProfiler(on_accelerator(self._device), warmup)
            return
        activities = [profiler.ProfilerActivity.CPU]
        if on_accelerator(self._device):
            activities.append(profiler.ProfilerActivity.CUDA)
        actions = profiler.ProfilerAction
        self._profile = profiler.profile(
            activities=activities, record_shapes=details, profile_memory=details, with_stack=stacks,
            schedule=lambda step: actions.WARMUP if step < warmup else actions.RECORD)

    def start(self) -> None:
        with profiler.record_function(operators.LABEL):
            pass  # its first use imports a module, which would lose the stacks
        if on_accelerator(self._device):
            torch.cuda.synchronize(self._device)  # or earlier kernels would show in the trace
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', '.*Profiler clears events')
            self._profile.__enter__()  # torch 1.9 has no start or stop
        self._running = True

    def label(self, phase: str | None) -> None:
        if self._label is not None:
            self._label.__exit__(None, None, None)
        self._label = phase and profiler.record_function(operators.LABEL + phase).__enter__()

    def next_step(self) -> None:
        self.label(None)
        self._profile.step()

    def stop(self) -> None:
        if self._running:
            self._running = False
            self.label(None)
            self._let_collectives_end()
            try:
                self._profile.__exit__(None, None, None)
            except UnicodeDecodeError:  # before 2.4, events are parsed here
                raise StacksLostError from None
            except RuntimeError as error:
                if 'Python replay stack is empty' in str(error):
                    raise StacksLostError from None
                raise

    def _let_collectives_end(self) -> None:
        """One that outlives the profiler writes its end into freed memory (torch 1.13, 2.1)."""
        if self._ranks.size == 1:
            return
        work = self._ranks.background
        deadline = time.monotonic() + _COLLECTIVE_PATIENCE_SECONDS
        while work is not None and not work.is_completed() and time.monotonic() < deadline:
            time.sleep(0.005)
        # gloo's thread tells the profiler only after it has woken whoever waits, as DDP does.
        time.sleep(_GLOO_GRACE_SECONDS)

    def events(self) -> list[Any]:
        try:
            return list(self._profile.events() or ())
        except UnicodeDecodeError:
            raise StacksLostError from None

    def spans(self) -> list[Span]:
        """Every call on the host, however short, in order."""
        raw = torch_internals.microsecond_events(self._profile)
        if raw:
            return sorted(Span(event.start_us(), event.correlation_id(),
                               event.start_us() + event.duration_us(), event.name())
                          for event in raw if event.device_type().name == 'CPU')
        return sorted(Span(event.time_range.start, event.id, event.time_range.end, event.name)
                      for event in self.events() if event.device_type.name == 'CPU')

    def steps(self) -> list[Operators]:
        events = self.events()
        if not all(event.name.isprintable() for event in events
                   if getattr(event, 'is_python_function', False)):
            raise StacksLostError
        starts = sorted(event.time_range.start for event in events
                        if event.device_type.name == 'CPU'
                        and event.name.startswith(operators.STEP_LABEL))
        steps: list[list[Any]] = [[] for _ in starts or [0]]
        for event in filter(operators.is_operator, events):
            steps[max(bisect.bisect(starts, event.time_range.start) - 1, 0)].append(event)
        return list(map(operators.total, steps))

    def export(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.renaming(path) as partial:
            self._profile.export_chrome_trace(str(partial))
