"""Runs the checks, and turns what they find into warnings."""
from __future__ import annotations

from typing import Any, Callable, Collection

import torch

from ..data.seeding import generators_kept
from ..run.events import Listener, Step
from ..run.probe import GradientWatcher, StepProbe
from ..run.protocol import Run
from .batch_size import BatchSize, ResumedBatchSize
from .check import FEW_STEPS, MANY_STEPS, Check, Launch
from .custom_keys import CustomKeys
from .frozen_batchnorm import FrozenBatchNorm
from .loss_terms import ConstantLoss, UnsummedLoss
from .pretrained import Pretrained
from .rank_weights import RankWeights
from .recipe import Recipe
from .record import Record
from .same_augmentations import SameAugmentations, WorkerWatch
from .same_order import SameOrder
from .same_samples import SameSamples
from .schedule import Schedule
from .unregistered_layers import UnregisteredLayers
from .untrained_parameters import UntrainedParameters
from .validation_state import ValidationState

CHECKS: dict[str, type[Check]] = {kind.name: kind for kind in (
    Pretrained, CustomKeys, BatchSize, ResumedBatchSize, Schedule, UnregisteredLayers,
    UntrainedParameters, ConstantLoss, UnsummedLoss, RankWeights, SameSamples, SameAugmentations,
    SameOrder, ValidationState, FrozenBatchNorm)}
_NEED_THE_PROBE = {UntrainedParameters, ConstantLoss, UnsummedLoss}


class SanityError(RuntimeError):
    """A check has found a mistake, and `strict` is set."""


class Inspector(Listener, GradientWatcher):
    """The ranks meet only in `_judge_together`, at steps that do not depend on any check."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._probe = run.shared(StepProbe)  # it must see `on_step_outputs` first
        run.shared(Recipe)  # now, before any hook changes the batch
        self._interval, self._strict = 1, False
        self._kinds: list[type[Check]] = []
        self._checks: list[Check] = []
        self._handlers: dict[str, list[Check]] = {}
        self._launch: Launch | None = None
        self._record: Record | None = None  # on rank 0
        self._warned: list[str] = []
        self._failures: list[str] = []  # that rank 0 has not logged yet
        self._in_eval_mode: list[torch.nn.Module] = []
        self._model_is_next = False

    def configure(self, interval: int, strict: bool, ignore: Collection[str]) -> None:
        self._interval, self._strict = interval, strict
        self._kinds = [kind for name, kind in CHECKS.items() if name not in ignore]
        if _NEED_THE_PROBE.intersection(self._kinds):
            self._probe.hold(self).watchers.append(self)
        if SameAugmentations in self._kinds:
            self._run.shared(WorkerWatch)

    def on_ready(self, run: Run) -> None:
        if run.model.training:
            self._in_eval_mode = [each for each in run.model.modules() if not each.training]

    def on_epoch_ready(self, run: Run) -> None:
        """The checks start only now, because hooks and a resume change the model until then."""
        if self._launch is not None:
            return
        first, last = run.ranks.share((run.position.iter, run.max_iters))
        launch = self._launch = Launch(first, last - first, self._in_eval_mode)
        with generators_kept():  # some checks import libraries
            if run.ranks.is_main:
                self._record = Record(run, [kind.name for kind in self._kinds])
                launch.stored = self._record.stored
            built = (self._attempt(kind, kind, run, launch) for kind in self._kinds
                     if kind.on_all_ranks or run.ranks.is_main)
            self._checks = [check for check in built if check is not None]
        self._handlers.clear()
        self._judge_together()

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._model_is_next = True
        self._tell('on_step_begin', step)

    def on_phase(self, run: Run, phase: str) -> None:
        if self._model_is_next and phase == 'step':
            self._model_is_next = False
            self._tell('on_train_step')

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self._tell('on_step_outputs')

    def allows_update(self, optimizer: torch.optim.Optimizer, scaler: Any) -> bool:
        self._tell('on_update', optimizer)
        return True

    def on_accumulated(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None: ...

    def on_epoch_end(self, run: Run) -> None:
        self._tell('on_epoch_end')

    def on_validation_begin(self, run: Run) -> None:
        self._tell('on_validation_begin')

    def on_validation_batch(self, run: Run, more: bool) -> None:
        self._tell('on_validation_batch', more)

    def on_step_end(self, run: Run, step: Step) -> None:
        launch = self._launch
        if launch is None:
            return
        launch.steps += 1
        self._tell('on_step_end')
        if (launch.steps in (FEW_STEPS, MANY_STEPS, launch.length)
                or (launch.first + launch.steps) % self._interval == 0):
            self._judge_together()
        elif any(check.has_news for check in self._checks):
            self._judge([check for check in self._checks if check.has_news], [])
            if run.ranks.size == 1:
                self._stop_if_strict()

    def on_error(self, run: Run, error: BaseException) -> None:
        self._tell('close')

    def on_close(self, run: Run) -> None:
        self._tell('close')

    def _judge_together(self) -> None:
        """Every rank must call. A rank sends a report even if all of its checks have failed."""
        own = {check.name: self._attempt(check, check.report) for check in self._checks
               if check.on_all_ranks}
        gathered, self._failures = self._run.ranks.gather((own, self._failures)), []
        self._failures += [failure for _, failures in gathered for failure in failures]
        self._judge(self._checks, [report for report, _ in gathered])
        self._stop_if_strict()

    def _judge(self, checks: list[Check], reports: list[dict[str, Any]]) -> None:
        record = self._record
        if record is None:
            return
        for check in checks:
            check.has_news = False
            its = [each.get(check.name) for each in reports] if check.on_all_ranks else []
            found = None if any(each is None for each in its) else (
                self._attempt(check, check.judge, its))
            for message in () if found is None else record.update(check.name, found, check.is_sure):
                self._warned.append(f"Sanity check: {message} If this is meant, give "
                                    f"SanityCheckHook ignore='{check.name}'.")
                self._run.warn(self._warned[-1])
        while self._failures:
            self._run.say(self._failures.pop(0))
        record.save()

    def _stop_if_strict(self) -> None:
        """Every rank must call. After the last step, an error would only cost the checkpoint."""
        if self._strict and self._launch is not None and not self._launch.finished:
            messages = self._run.ranks.share(self._warned)
            if messages:
                raise SanityError('\n'.join([*messages, 'Training stops, because strict=True.']))

    def _tell(self, event: str, *args: Any) -> None:
        if event not in self._handlers:
            self._handlers[event] = [check for check in self._checks
                                     if getattr(type(check), event) is not getattr(Check, event)]
        for check in self._handlers[event]:
            self._attempt(check, getattr(check, event), *args)

    def _attempt(self, check: Any, action: Callable[..., Any], *args: Any) -> Any:
        """Returns None and drops the check, if `action` raises."""
        try:
            return action(*args)
        except Exception as error:
            self._failures.append(f"SanityCheckHook goes on without the check '{check.name}', "
                                  f'which failed on rank {self._run.ranks.rank}: {error!r}')
            if check in self._checks:
                self._checks = [other for other in self._checks if other is not check]
                self._handlers.clear()
                self._attempt(check, check.close)
            return None
