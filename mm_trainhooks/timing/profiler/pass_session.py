"""Profiles the forward and the backward pass apart."""
from __future__ import annotations

from ...run.events import Step
from ...run.protocol import Run
from .session import Session

_STEPS_TO_FIND_A_PASS = 2  # the probe learns about a custom train_step from its first call


class PassSession(Session):
    """The forward pass and the backward pass of a step, each with a profiler of its own."""

    def __init__(self, run: Run, passes: list[str], skip: int, sort_by: str | None,
                 row_limit: int) -> None:
        super().__init__(run, sort_by, row_limit, stacks=True)
        self._wanted = passes
        self._skip = skip
        self._seen: set[str] = set()
        self._pass = ''
        self._iteration = self._steps_watched = 0
        self._hold_probe(skip)

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._iteration = step.position.iter + 1

    def on_phase(self, run: Run, phase: str) -> None:
        if self.done or self._skip:
            return
        self._seen.add(phase)
        with self._guard():
            goes_on = self._pass == 'step' or (self._pass == 'forward'
                                               and phase in ('forward', 'loss', 'hooks'))
            if not goes_on:
                self._end_pass()
            if self._capture is None and phase in self._wanted:
                self._start()
                if self._capture is not None:
                    self._pass = phase
            if self._capture is not None:
                self._capture.label(phase)

    def on_step_outputs(self, run: Run, step: Step) -> None:
        if self._capture is not None:
            with self._guard():
                self._end_pass()

    def _end_pass(self) -> None:
        name, self._pass, rank = self._pass, '', self._run.ranks.rank
        if name:
            path = self._run.work_dir / f'{name}_trace{f"_rank{rank}" if rank else ""}.json'
            steps = self._stop(path)
            if steps:
                self._wanted.remove(name)
                title = f'{name.capitalize()} profile of iteration {self._iteration}'
                self._run.say(f'{self._table(title, steps[0])}\nIts trace is {path}.')

    def on_step_end(self, run: Run, step: Step) -> None:
        if self.done:
            return
        if self._skip:
            self._skip -= 1
            self._hold_probe(self._skip)
            return
        self.on_step_outputs(run, step)
        self._steps_watched += 1
        hidden = [name for name in self._wanted if name not in self._seen]
        if hidden and self._steps_watched >= _STEPS_TO_FIND_A_PASS:
            run.warn(f"In this model's train_step, {' and '.join(hidden)} cannot be told from the "
                     'rest, so the whole of it is profiled.')
            self._wanted = [name for name in self._wanted if name not in hidden] + ['step']
        if not self._wanted:
            self._finish()

    def on_close(self, run: Run) -> None:
        if not self.done:
            self._give_up()
            run.say('The launch ended before the step that was to be profiled.')
