"""Stands between backward and the update: logs norms, and stops what is not finite."""
from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, Callable, Sequence

from torch.optim import Optimizer

from ..base.text import name_some
from ..logs.scalars import ScalarLog
from ..run.events import Listener, Step
from ..run.probe import GradientWatcher, StepProbe
from ..run.protocol import Run
from . import gradient_norms
from .attribute_backup import AttributeBackup
from .buffer_backup import BufferBackup
from .gradient_norms import Reading
from .naming import main_modules, nonfinite_values
from .nonfinite import Fault, describe
from .use import GradientError, GradientUse

MOST_SKIPS = 10  # in a row
# A GradScaler halves its scale at each overflow. Beyond these, a lower scale is not the cure.
MOST_OVERFLOWS = 50  # in a row
LEAST_SCALE = 1e-4


class UpdatePolicy(ABC):
    """Has the say over updates that are dropped. Every rank is asked and told the same."""

    @abstractmethod
    def wants_drop(self, optimizer: Optimizer) -> bool:
        """Whether to drop the update that is under way, even if it is finite."""

    @abstractmethod
    def on_dropped(self, optimizer: Optimizer, faults: Sequence[Fault], message: str) -> None: ...

    @abstractmethod
    def on_allowed(self, loss: float | None) -> None:
        """`loss` is the mean over ranks and over the accumulation, if it could be seen."""


class _Streaks:
    """What is counted for one optimizer."""

    def __init__(self) -> None:
        self.skips = self.overflows = 0
        self.norm = 0.0
        self.period = 0  # the last one whose module norms were logged
        # From earlier steps of this accumulation:
        self.fault: Fault | None = None
        self.losses: list[float] = []


class GradientGate(GradientWatcher, Listener):
    """Hooks share it, and set what they want of it during set-up."""

    def __init__(self, run: Run) -> None:
        self.action = 'skip'
        self.interval: int | None = None  # between logs of module norms; None logs no norm at all
        self.policy: UpdatePolicy | None = None  # outranks `action`
        self.use = GradientUse(run)
        self._run = run
        self._probe = run.shared(StepProbe).hold(self)
        self._probe.watchers.append(self)
        self._buffers: BufferBackup | None = None
        self._attributes: AttributeBackup | None = None
        self._before_forward: Callable[[], None] | None = None
        self._in_train_step = self._undo_attributes = False
        self._streaks: dict[Optimizer, _Streaks] = defaultdict(_Streaks)
        self._first_iter = self._quiet_until = self._unmentioned = 0

    def on_ready(self, run: Run) -> None:
        self._first_iter = run.position.iter

    def on_epoch_ready(self, run: Run) -> None:
        if not run.gradients_pending:
            self._buffers = self._attributes = None  # a hook may have replaced modules

    def on_step_begin(self, run: Run, step: Step) -> None:
        self.use.begin_step()
        # A dropped update takes its whole accumulation along, whichever step and rank spoilt it.
        pending = run.gradients_pending
        for streaks in () if pending else self._streaks.values():
            streaks.fault, streaks.losses = None, []
        if self.action != 'skip' and not self.policy:
            return
        if pending and self._attributes:
            self._before_forward = self._attributes.go_on
        else:
            self._buffers = self._buffers or BufferBackup(run.model)
            self._buffers.save()
            self._attributes = self._attributes or AttributeBackup(run.model)
            self._before_forward = self._attributes.save

    def on_phase(self, run: Run, phase: str) -> None:
        # Only now: what hooks have switched on the model must outlast a dropped update.
        if self._before_forward is not None and phase == 'step':
            save, self._before_forward = self._before_forward, None
            self._in_train_step = True
            save()

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self._in_train_step = False
        self._restore_attributes()

    def on_close(self, run: Run) -> None:
        self.use.close()

    def _restore_state(self) -> None:
        if self._buffers is not None and self._attributes is not None:
            self._buffers.restore()
            self._undo_attributes = True
            if not self._in_train_step:  # the rest of `train_step` may need what it has set
                self._restore_attributes()

    def _restore_attributes(self) -> None:
        if self._undo_attributes and self._attributes is not None:
            self._undo_attributes = False
            self._attributes.restore()

    def _mend_buffers(self, only_statistics: bool) -> None:
        """Runs after a step with a finite loss.

        Other buffers than statistics may hold inf by design.
        """
        names = self._buffers.spoilt(only_statistics) if self.policy and self._buffers else []
        if names:
            self._restore_state()
            run = self._run
            # Both stacks show only errors of ranks other than 0.
            (run.logger.warning if run.ranks.is_main else run.logger.error)(
                f'RecoveryHook puts the buffers back as they were before '
                f'{run.step and run.step.position.advanced()}, on rank {run.ranks.rank}, because '
                f'that step left these not finite: {name_some(names)}.')

    def on_accumulated(self, optimizer: Optimizer, scaler: Any) -> None:
        """Each rank by itself; they compare notes at the update."""
        self.use.check_ddp_can_finish(updating=False)
        streaks = self._streaks[optimizer]
        reading = gradient_norms.read(optimizer, self._probe.totals, None)
        streaks.losses.append(reading.loss)
        if reading.bad_loss or (reading.bad_norms and scaler is None):
            fault = self._examine(reading)
            if fault is not None:
                if self.action == 'raise' and not self.policy:
                    self._raise(describe([fault], self._run.ranks.size))
                streaks.fault = streaks.fault or fault
                self._restore_state()
        if self._attributes is not None:
            self._attributes.pause()

    def allows_update(self, optimizer: Optimizer, scaler: Any) -> bool:
        """Every rank must call, and all get the same answer."""
        self.use.check_ddp_can_finish(updating=True)
        ranks, streaks = self._run.ranks, self._streaks[optimizer]
        earlier, losses = streaks.fault, streaks.losses
        streaks.fault, streaks.losses = None, []
        if self.policy and self.policy.wants_drop(optimizer):
            self._restore_state()
            return False
        statistics = self._buffers.sum_of_statistics() if self.policy and self._buffers else None
        reading = gradient_norms.read(optimizer, self._probe.totals, scaler, ranks,
                                      earlier is not None, losses, statistics)
        remark = ''
        if reading.bad_norms and not reading.bad_loss and scaler is not None:
            streaks.overflows += 1
            if streaks.overflows < MOST_OVERFLOWS and reading.scale >= LEAST_SCALE:
                self._mend_buffers(only_statistics=False)
                return True  # the scaler drops this update by itself, and must see it to adapt
            remark = (f'\n  This is no ordinary AMP overflow: it is number {streaks.overflows} '
                      f'in a row, at a loss scale of {reading.scale:g}.')
        if reading.bad_norms or reading.bad_loss:
            own = self._examine(reading)
            faults = [fault for fault in ranks.all_gather(earlier or own) if fault is not None]
            if faults:
                return self._act(optimizer, faults, describe(faults, ranks.size) + remark)
        if reading.bad_extra:
            self._mend_buffers(only_statistics=True)
        streaks.skips = streaks.overflows = 0
        if self.policy:
            self.policy.on_allowed(reading.loss if self._probe.totals else None)
        if self.interval:
            self.use.note_norms(reading.parameters, reading.norms)
            self._log_norms(reading, streaks, self.interval)
        return True

    def _examine(self, reading: Reading) -> Fault | None:
        broken = gradient_norms.look_closer(reading)
        if broken or nonfinite_values(self._probe.totals):
            return Fault.of(self._run, self._probe, self.use, broken)
        return None

    def _act(self, optimizer: Optimizer, faults: Sequence[Fault], message: str) -> bool:
        if self.policy:
            self._restore_state()
            self.policy.on_dropped(optimizer, faults, message)
            return False
        if self.action == 'raise':
            self._raise(message)
        if self.action == 'warn':
            self._warn_sparingly(message)
            return True
        self._restore_state()
        streaks = self._streaks[optimizer]
        streaks.skips += 1
        if streaks.skips > MOST_SKIPS:
            self._raise(f'{message}\n  The {MOST_SKIPS} updates before it were skipped as well.')
        self._run.warn(f'GradChecker skips this update. {message}')
        return False

    def _raise(self, message: str) -> None:
        raise GradientError(f'{message}\n  The update was not applied. To find the layer, run '
                            f'`mm-trainhooks replay` on {self._run.work_dir}')

    def _warn_sparingly(self, message: str) -> None:
        """Once the weights are not finite, every step would give the same warning."""
        iteration = self._run.position.iter
        if iteration < self._quiet_until:
            self._unmentioned += 1
            return
        since = (f'\n  So were {self._unmentioned} more since the last such warning.'
                 if self._unmentioned else '')
        self._run.warn(f'GradChecker: {message}{since}')
        self._quiet_until, self._unmentioned = iteration + (self.interval or 1), 0

    def _log_norms(self, reading: Reading, streaks: _Streaks, interval: int) -> None:
        scalars, scale = self._run.shared(ScalarLog), reading.scale or 1.0
        streaks.norm = math.hypot(*reading.norms) / scale
        if not self._probe.clips_by_norm:  # the stack then logs this very number
            scalars.record('grad_norm', math.hypot(*[each.norm for each in self._streaks.values()]))
        assert self._run.step is not None
        period = (self._run.step.position.iter + 1) // interval
        if period > max(streaks.period, self._first_iter // interval):
            streaks.period = period
            modules = main_modules(self.use.parameters)
            norms: dict[str, list[float]] = {}
            for parameter, norm in zip(reading.parameters, reading.norms):
                if id(parameter) in self.use.names:
                    norms.setdefault(modules[self.use.names[id(parameter)]], []).append(norm)
            for module, parts in norms.items():
                scalars.record_seldom(f'grad/{module}', math.hypot(*parts) / scale)
