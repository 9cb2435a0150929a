from __future__ import annotations

import logging
from typing import Any

from ..base import arguments, units
from ..logs.scalars import ScalarLog
from ..resume.settings import Settings
from ..run.events import Listener, Step
from ..run.probe import StepProbe
from ..run.protocol import Run
from ..timing import memory_watch, stragglers
from ..timing.clock import Laps, PhaseClock, Totals
from ..timing.recorder import Recorder

_LEAST_STEPS_A_LINE = 100


class IterationTimer(Listener):
    """Logs where the time of a step goes, and records it for ``mm-trainhooks report``.

    Also warns of memory that keeps growing.

    Args:
        warmup_iter: Iterations at the start of each launch that are left out.
    """

    def __init__(self, warmup_iter: int = 1) -> None:
        self.warmup_iter = arguments.whole_number('warmup_iter', warmup_iter, least=0)

    def on_setup(self, run: Run) -> None:
        run.shared(StepProbe).hold(self).calls_hook_points = True
        self._clock = run.shared(PhaseClock)
        self._clock.warmup = self.warmup_iter
        self._recorder = run.shared(Recorder)
        self._memory = run.shared(memory_watch.MemoryWatch)
        self._growing: set[str] = set()  # the kinds of memory that the log has warned of
        self._laps = Laps(self._clock.totals)
        self._steps_since_line = 0
        self._blamed: tuple[int, str] | None = None

    def on_start(self, run: Run) -> None:
        self._scalars = run.shared(ScalarLog)
        self._recorder.continues_run = run.shared(Settings).automatic

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self._steps_since_line += 1
        iteration = step.position.iter + 1
        if self._steps_since_line >= _LEAST_STEPS_A_LINE and self._scalars.is_due(
                iteration, step.position.inner_iter + 1):
            self._steps_since_line = 0
            scalars = self._report(run, 'Timing', self._laps.take(), run.max_iters - iteration)
            if scalars:
                self._scalars.write(scalars, iteration)

    def on_end(self, run: Run) -> None:
        self._clock.catch_up()
        self._report(run, 'Timing of this launch', self._clock.totals, 0)

    def _report(self, run: Run, title: str, totals: Totals, steps_left: int) -> dict[str, float]:
        """Every rank enters."""
        seconds = sum(totals.seconds.values())
        means = totals.means
        ranks = run.ranks.gather((means, totals.samples, self._recorder.measure_memory(),
                                  self._memory.warnings))
        self._pass_on_growth(run, [rank[3] for rank in ranks])
        if not ranks or not all(rank[0] for rank in ranks):
            return {}
        rate, peak = sum(rank[1] for rank in ranks) / seconds, max(rank[2] for rank in ranks)
        parts = ', '.join(f'{phase} {units.interval(mean)}' for phase, mean in means.items())
        left = self._clock.seconds_left(steps_left)
        run.say(f'{title}: {units.interval(seconds / totals.steps)} a step ({parts}); '
                f'{units.number(rate)} samples/s; peak memory {units.size(peak)}'
                + (f'; {arguments.describe_duration(left)} left' if left else ''))
        self._name_straggler(run, stragglers.find(stragglers.without_waits_for_rank_0(
            dict(enumerate(rank[0] for rank in ranks))), totals.steps))
        return {**{f'timing/{phase}': mean for phase, mean in means.items()},
                'timing/samples_per_second': rate, 'timing/peak_memory': peak}

    def _pass_on_growth(self, run: Run, by_rank: list[dict[str, Any]]) -> None:
        """Rank 0 warns for itself at once. The log shows no other rank's warnings."""
        for rank, warnings in enumerate(by_rank):
            for kind in warnings.keys() - self._growing:
                self._growing.add(kind)
                if rank:
                    run.warn(memory_watch.describe(warnings[kind]))

    def _name_straggler(self, run: Run, straggler: stragglers.Straggler | None) -> None:
        blamed = straggler and (straggler.rank, straggler.phase)
        if blamed and blamed != self._blamed:
            run.say(f'{straggler}.', logging.WARNING)
        self._blamed = blamed
