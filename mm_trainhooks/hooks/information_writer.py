from __future__ import annotations

import math
from typing import Any, Dict, List, Mapping

from ..base import units
from ..base.arguments import describe_duration
from ..logs.scalars import ScalarLog, as_number, numbers_of_heads
from ..run.events import Listener, Step
from ..run.probe import StepProbe
from ..run.protocol import Run
from ..timing.clock import Laps, PhaseClock

Sums = Dict[str, List[float]]  # for each name, the sum and the count


def _add(sums: Sums, name: str, value: float, count: float = 1) -> None:
    total = sums.setdefault(name, [0.0, 0])
    total[0] += value
    total[1] += count


def _means(sums: Sums) -> dict[str, float]:
    return {name: value / count for name, (value, count) in sums.items()}


def _describe(means: Mapping[str, float]) -> str:
    """The heads of a loss follow it in brackets."""
    heads: dict[str, list[str]] = {}
    for name, value in means.items():
        loss, _, number = name.rpartition('/head')
        if loss in heads and number.isdigit():
            heads[loss].append(f'{value:.4g}')
        else:
            heads[name] = []
    return '  '.join(f'{name} {means[name]:.4g}' + (f' [{" ".join(parts)}]' if parts else '')
                     for name, parts in heads.items())


class InformationWriter(Listener):
    """Logs one compact progress line and the means of each epoch, and feeds the back ends."""

    def __init__(self) -> None:
        self._epoch: Sums = {}
        self._window: Sums = {}

    def state_dict(self) -> dict[str, Sums]:
        return {'epoch': self._epoch, 'window': self._window}

    def load_state_dict(self, state: dict[str, Sums]) -> None:
        self._epoch, self._window = state['epoch'], state['window']

    def on_setup(self, run: Run) -> None:
        self._epoch, self._window = {}, {}
        self._probe = run.shared(StepProbe).hold(self)
        self._clock = run.shared(PhaseClock)
        self._laps = Laps(self._clock.totals)

    def on_start(self, run: Run) -> None:
        self._scalars = run.shared(ScalarLog)

    def on_step_outputs(self, run: Run, step: Step) -> None:
        iteration, inner_iter = step.position.iter + 1, step.position.inner_iter + 1
        losses = self._losses(step.outputs)
        for name, value in losses.items():
            _add(self._window, name, value)
            if math.isfinite(value):  # one overflow would otherwise hide a whole epoch
                _add(self._epoch, name, value)
        scalars = {f'train_batch/{name}': value for name, value in losses.items()}
        if run.optimizers:
            scalars['lr'] = float(run.optimizers[0].param_groups[0]['lr'])
        if self._scalars.is_due(iteration, inner_iter):
            run.say(self._progress(run, iteration, inner_iter, scalars.get('lr')))
            self._window = {}
        # Now, and not in `on_epoch_end`: some back ends accept nothing for a step once it is over.
        if self._ends_epoch(run, iteration, inner_iter):
            scalars.update(self._close_epoch(run, iteration))
        self._scalars.write(scalars, iteration)

    def on_epoch_end(self, run: Run) -> None:
        if any(run.ranks.all_gather(bool(self._epoch))):  # it was not as long as the loader said
            self._scalars.write(self._close_epoch(run, run.position.iter, ended=True),
                                run.position.iter)

    def _losses(self, outputs: Any) -> dict[str, float]:
        returned = {name: value for terms in self._probe.terms if isinstance(terms, Mapping)
                    for name, value in terms.items()}
        losses = {}
        for name, value in list(self._scalars.logged(outputs).items()):
            heads = numbers_of_heads(value)
            if heads:
                value = sum(heads)
                self._scalars.correct(outputs, name, value)  # both stacks' loggers fail on a list
            number = as_number(value)
            if number is not None:
                losses[name] = number
                losses.update({f'{name}/head{index}': head for index, head
                               in enumerate(heads or numbers_of_heads(returned.get(name)))})
        return losses

    def _ends_epoch(self, run: Run, iteration: int, inner_iter: int) -> bool:
        if run.by_epoch:
            return inner_iter == len(run.loader)
        try:
            return iteration == run.max_iters or iteration % len(run.loader) == 0
        except TypeError:  # a stream has no length
            return False

    def _close_epoch(self, run: Run, iteration: int, ended: bool = False) -> dict[str, float]:
        """Every rank enters."""
        sums: Sums = {}
        for rank in run.ranks.gather(self._epoch):
            for name, (value, count) in rank.items():
                _add(sums, name, value, count)
        self._epoch = {}
        means = _means(sums)
        span = (f'Epoch {run.position.epoch + (not ended)}' if run.by_epoch
                else f'Pass ending at iteration {iteration},')
        run.say(f'{span} means: {_describe(means)}')
        return {self._scalars.epoch_tag.format(name): value for name, value in means.items()}

    def _progress(self, run: Run, iteration: int, inner_iter: int, lr: float | None) -> str:
        place = (f'[{run.position.epoch + 1}/{run.max_epochs}][{inner_iter}/{len(run.loader)}]'
                 if run.by_epoch else f'[{iteration}/{run.max_iters}]')
        parts = [f'Train {place}', _describe(_means(self._window))]
        if lr is not None:
            parts.append(f'lr {lr:.3g}')
        times = self._laps.take().means
        left = self._clock.seconds_left(run.max_iters - iteration)
        if times:
            parts += [f'data {units.interval(times.get("data", 0))}',
                      f'step {units.interval(sum(times.values()))}']
        if left:
            parts.append(f'{describe_duration(left)} left')
        return '  '.join(parts)
