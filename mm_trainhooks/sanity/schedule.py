"""Finds a schedule of the learning rate that ends long before or after training does."""
from __future__ import annotations

from typing import Any

from .check import Check
from .recipe import Recipe, Stage

# The shares of the run between which a smooth decay may end. Recipes put their last milestone
# earlier than that, but not in the first half.
_EARLIEST, _LATEST, _EARLIEST_MILESTONE = 0.7, 1.4, 0.5


class Schedule(Check):
    """A rate that is constant, or only warms up, is taken to be meant."""

    name = 'schedule'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        faults = map(self._fault, self.run.shared(Recipe).schedules)
        self.found = {str(number): fault for number, fault in enumerate(faults) if fault}

    def _length(self, stage: Stage) -> int | None:
        return self.run.max_epochs if stage.by_epoch else self.run.max_iters

    def _ends(self, stage: Stage, verb: str, when: float) -> str:
        unit = 'epoch' if stage.by_epoch else 'iteration'
        return (f'{stage.name} {verb} after {unit} {when:.0f}, and training ends after {unit} '
                f'{self._length(stage)}.')

    def _fault(self, stages: list[Stage]) -> str | None:
        running = [(stage, self._length(stage) or 0) for stage in stages if self._length(stage)]
        for stage, length in running:
            if stage.kind == 'warm-up' and stage.end > length:
                return (f'{self._ends(stage, "ends", stage.end)} The learning rate never reaches '
                        'its full value. Shorten the warm-up.')
        if any(stage.kind == 'other' and stage.end >= _EARLIEST * length
               for stage, length in running):
            return None
        decays = sorted((each for each in running if each[0].kind in ('decay', 'steps')),
                        key=lambda each: each[0].end / each[1])
        faults = [self._misfit(stage, length) for stage, length in decays]
        if faults:
            return faults[-1] if all(faults) else None
        return next((f'{stage.name} counts epochs, but training counts {self.run.max_iters} '
                     'iterations and has no epochs. The learning rate never decays. Set '
                     'by_epoch=False, and give the schedule in iterations.'
                     for stage in stages if stage.kind in ('decay', 'steps')), None)

    def _misfit(self, stage: Stage, length: int) -> str | None:
        fix = 'Make the schedule as long as training.'
        if stage.kind == 'steps':
            if stage.first_change >= length:
                return (f'{self._ends(stage, "first lowers the rate", stage.first_change)} The '
                        f'learning rate never decays. {fix}')
            if stage.first_change >= stage.switched_off:
                return (f'{self._ends(stage, "ends", stage.switched_off)} That is before its first '
                        'milestone, so the learning rate never decays. Raise its `end`.')
            if stage.end < _EARLIEST_MILESTONE * length:
                return (f'{self._ends(stage, "last lowers the rate", stage.end)} Most of the run '
                        f'trains at the lowest learning rate. {fix}')
        elif stage.end > _LATEST * length:
            return (f'{self._ends(stage, "ends", stage.end)} The learning rate is still high at '
                    f'the end. {fix}')
        elif stage.end < _EARLIEST * length:
            return (f'{self._ends(stage, "ends", stage.end)} From then on the learning rate stays '
                    f'at its lowest, or a cosine rises again. {fix}')
        return None
