"""Profiles real training steps as they come. A profiler that fails never ends training."""
from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import Any, Iterator

from ...run.events import Listener
from ...run.probe import StepProbe
from ...run.protocol import Run
from .. import records
from ..clock import PhaseClock
from . import operators
from .capture import HAS_STACKS, Capture, StacksLostError, Turns
from .operators import Operators

_PROBE_LEAD_STEPS = 2  # one to attach, and one to learn about a custom train_step


class Session(Listener):
    """Listens from its construction, counts steps from there, and ends with `done` set."""

    def __init__(self, run: Run, sort_by: str | None, row_limit: int, stacks: bool) -> None:
        self.done = False
        self._run = run
        self._sort_by, self._row_limit, self._stacks = sort_by, row_limit, stacks
        self._lost_stacks = False
        self._turns = run.shared(Turns)
        self._turns.unfinished.add(self)
        self._capture: Capture | None = None
        run.listen(self)

    @property
    def profiled(self) -> bool:
        """No step is left to profile, though results may still be on their way."""
        return self.done

    def conclude(self) -> None:
        """Make the most of what has been profiled, and end."""

    def _hold_probe(self, steps_to_go: float) -> None:
        """Holds it only around the profiled steps, so that the others cost nothing."""
        probe = self._run.shared(StepProbe)
        (probe.hold if steps_to_go <= _PROBE_LEAD_STEPS else probe.let_go)(self)

    def _start(self, warmup: int = 0) -> None:
        if self._turns.take(self):
            if self._stacks and not HAS_STACKS:
                self._stacks = False
                self._run.say('Profiling without Python stacks, which need torch 1.13 or later.')
            self._capture = Capture(self._run, self._stacks, warmup)
            self._capture.start()
            self._spoil_timing()

    def _spoil_timing(self) -> None:
        clock = self._run.find(PhaseClock)
        if clock is not None:
            clock.profiled = True

    def _stop(self, path: Path | None) -> list[Operators]:
        """Empty if there is no `path`, or the steps have to be profiled again."""
        capture, self._capture = self._capture, None
        self._turns.release(self)
        if capture is None:
            return []
        self._spoil_timing()
        try:
            capture.stop()
            steps = [] if path is None else capture.steps()
        except StacksLostError:
            if not self._stacks:
                raise
            # An import happens once, so the second attempt is usually spared.
            self._stacks, self._lost_stacks = not self._lost_stacks, True
            self._run.logger.warning(
                "torch's profiler garbled its Python stacks, as it does if a module is imported. "
                'Profiling the next steps instead%s.', '' if self._stacks else ', without stacks')
            return []
        if path is not None:
            capture.export(path)
        return steps

    def _finish(self) -> None:
        self.done = True
        self._hold_probe(math.inf)
        self._turns.unfinished.discard(self)
        self._run.unlisten(self)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run.logger.error('Profiling failed, and is given up: %r', error)
            self._give_up()
            with contextlib.suppress(OSError):  # for a command that is waiting
                self._record({'error': repr(error)})

    def _record(self, summary: dict[str, Any]) -> None:
        if self._run.ranks.is_main:
            records.write(records.profile_path(self._run.work_dir),
                          records.encode({'written': time.time(), **summary}))

    def _give_up(self) -> None:
        with contextlib.suppress(Exception):
            self._stop(None)
        self._finish()

    def _table(self, title: str, totals: Operators) -> str:
        return operators.table(title, totals, self._sort_by, self._row_limit)

    def on_error(self, run: Run, error: BaseException) -> None:
        if not self.done:
            self._give_up()
