"""The part of `mm-trainhooks verify` inside a launch: follows the itinerary, and stops on cue."""
from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Callable, Iterator

from ...base.patching import class_names
from ...data import stock_samplers
from ...resume.check.checker import usual_noise
from ...resume.resumer import Resumer
from ...resume.settings import Settings
from ...run.events import Step
from ...run.protocol import Run
from ...stopping.overlap import Overlap
from ...stopping.requests import Request
from ...stopping.supervisor import Supervisor
from ..trial import Trial
from .itinerary import Itinerary
from .operations import OperationTrace
from .step_trace import StepTrace

VALIDATION_BATCHES = 2


class Verifier(Trial):
    """Each stack's subclass says how its validations are brought about."""

    def can_validate(self, run: Any) -> bool:
        return False

    def steer_validation(self, run: Any) -> None:
        """Let `validation_due` decide, and let a metric fail on the few results that it gets."""

    def on_setup(self, run: Run) -> None:
        super().on_setup(run)
        self._empty_epoch = False
        self._validated = False
        self._last_step = self.plan.details['operations_until']
        if self._last_step is not None:
            run.listen(OperationTrace(Path(self.plan.folder), self._last_step))
        else:
            # Tracing would break up torch.compile's graphs, and so verify another model.
            run.listen(StepTrace(Path(self.plan.folder), follow_calls=not self.facts['compiled']))

    def on_prepare(self, run: Run) -> None:
        super().on_prepare(run)
        run.shared(Settings).overlap = self.plan.details['overlap']

    def on_load(self, run: Run) -> None:
        details = self.plan.details
        self._route = Itinerary(
            min(details['iterations'], run.max_iters), run.max_iters, run.max_epochs,
            len(run.loader) if run.by_epoch else run.max_iters, self.can_validate(run),
            details['tour'])
        if run.by_epoch:
            run.shared(Resumer).collector.cursor.batches_in = self._route.batches_in

    def on_start(self, run: Run) -> None:
        self._report(run)
        if not self._route.tour:
            return
        self.steer_validation(run)
        run.patches.wrap(run.batches, 'side_pass', _shorten_validation)
        for hook in run.hooks:
            if class_names(hook) & {'CheckpointHook', 'PreciseBNHook'}:  # minutes, in each epoch
                run.patches.wrap(hook, 'after_train_epoch', self.unless_empty)

    def _report(self, run: Run, finished: bool = False) -> None:
        """Every rank calls."""
        self.report(run, itinerary=self._route._asdict(), had_hook=self.facts['had_hook'],
                    compiled=self.facts['compiled'], exact=run.batches.seeds is not None,
                    finished=finished, validated=self._validated, iteration=run.position.iter,
                    noise=usual_noise(run)._asdict(),
                    inexact=list(itertools.chain(*run.ranks.gather(run.inexact_reasons))))

    def on_suspend(self, run: Run) -> None:
        self._report(run)

    def validation_due(self, run: Run) -> bool | None:
        """None while the config decides, as it does in the opening."""
        if not self._route.validates_after_opening or run.position.iter < self._route.opening:
            return None
        return run.position.iter == self._route.opening

    def unless_empty(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if self._empty_epoch else original(*args, **kwargs)

    def on_epoch_begin(self, run: Run) -> None:
        self._empty_epoch = run.by_epoch and self._route.batches_in(run.position.epoch) == 0

    def on_epoch_end(self, run: Run) -> None:
        if run.by_epoch:  # a pass that was cut short leaves samples behind in a batch sampler
            stock_samplers.empty_buckets(stock_samplers.chain(run.loader))

    def on_step_end(self, run: Run, step: Step) -> None:
        if self._route.stops_at(run.position):
            self._stop(run)

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        if self._route.validates_after_opening and run.position.iter == self._route.opening:
            self._validated = True
            self._stop(run)

    def _stop(self, run: Run) -> None:
        if self.plan.details['interrupt']:
            supervisor = run.shared(Supervisor)
            supervisor.requests.add(Request.PAUSE, 'mm-trainhooks verify')
            supervisor.agreed |= Request.PAUSE  # all ranks have this cue; asking takes a step

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        # On MMCV 1.x a validation has its safe point inside a step that is not yet recorded.
        # Going on to the next update makes sure that the resumed optimizer has stepped.
        overlap = run.find(Overlap)
        if run.step is not None or run.gradients_pending or (overlap and overlap.under_way):
            return
        if (self._route.ends_at(run.position) or run.position.iter >= run.max_iters
                or (self._last_step is not None and run.position.iter > self._last_step)):
            self.on_end(run)

    def on_end(self, run: Run) -> None:
        self._report(run, finished=True)
        self.leave(run)


def _shorten_validation(side_pass: Callable[..., Iterator[Any]], loader: Any, purpose: str,
                        *position: int) -> Iterator[Any]:
    batches = side_pass(loader, purpose, *position)
    return itertools.islice(batches, VALIDATION_BATCHES) if purpose == 'validation' else batches


def or_else(result: Any, run: Run) -> Callable[..., Any]:
    """For `Patches.wrap`, around a metric: some insist on a result for every sample."""
    def attempt(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return compute(*args, **kwargs)
        except Exception as error:
            run.logger.info(f'A metric is left out, as it fails on so few batches: {error!r}')
            return result

    return attempt
