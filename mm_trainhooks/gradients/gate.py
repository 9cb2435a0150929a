"""Stands between backward and the update: logs norms, and stops what is not finite."""
from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from torch.optim import Optimizer

from ..logs.scalars import ScalarLog
from ..run.probe import GradientWatcher, StepProbe
from ..run.protocol import Run
from . import gradient_norms
from .buffer_backup import BufferBackup
from .gradient_norms import Reading
from .naming import main_modules, nonfinite_values
from .nonfinite import Fault, describe
from .use import GradientError, GradientUse

MOST_SKIPS = 10  # in a row
# A GradScaler halves its scale at each overflow. Beyond these, a lower scale is not the cure.
MOST_OVERFLOWS = 50  # in a row
LEAST_SCALE = 1e-4


class _Streaks:
    """What is counted for one optimizer."""

    def __init__(self, period: int) -> None:
        self.skips = self.overflows = 0
        self.norm = 0.0
        self.period = period  # the last one whose module norms were logged
        self.fault: Fault | None = None  # from an earlier step of this accumulation


class GradientGate(GradientWatcher):
    def __init__(self, run: Run, use: GradientUse, interval: int, action: str) -> None:
        self._run, self._use, self._interval, self._action = run, use, interval, action
        self._probe = run.shared(StepProbe)
        self._scalars = run.shared(ScalarLog)
        self._buffers = BufferBackup(run.model) if action == 'skip' else None
        period = run.position.iter // interval
        self._streaks: dict[Optimizer, _Streaks] = defaultdict(lambda: _Streaks(period))
        self._quiet_until = 0
        self._unmentioned = 0
        self._probe.watchers.append(self)

    def begin_step(self) -> None:
        if self._buffers is not None:
            self._buffers.save()

    def _restore_buffers(self) -> None:
        if self._buffers is not None:
            self._buffers.restore()

    def on_accumulated(self, optimizer: Optimizer, scaler: Any) -> None:
        """Each rank by itself; they compare notes at the update."""
        self._use.check_ddp_can_finish(updating=False)
        streaks = self._streaks[optimizer]
        reading = gradient_norms.read(optimizer, self._probe.totals, None)
        if reading.bad_loss or (reading.bad_norms and scaler is None):
            fault = self._examine(reading)
            if fault is not None:
                if self._action == 'raise':
                    self._raise(describe([fault], self._run.ranks.size))
                streaks.fault = streaks.fault or fault
                self._restore_buffers()

    def allows_update(self, optimizer: Optimizer, scaler: Any) -> bool:
        """Every rank must call, and all get the same answer."""
        self._use.check_ddp_can_finish(updating=True)
        ranks, streaks = self._run.ranks, self._streaks[optimizer]
        earlier, streaks.fault = streaks.fault, None
        reading = gradient_norms.read(optimizer, self._probe.totals, scaler, ranks,
                                      doubted=earlier is not None)
        remark = ''
        if reading.bad_norms and not reading.bad_loss and scaler is not None:
            streaks.overflows += 1
            if streaks.overflows < MOST_OVERFLOWS and reading.scale >= LEAST_SCALE:
                return True  # the scaler drops this update by itself, and must see it to adapt
            remark = (f'\n  This is no ordinary AMP overflow: it is number {streaks.overflows} '
                      f'in a row, at a loss scale of {reading.scale:g}.')
        if reading.bad_norms or reading.bad_loss:
            own = self._examine(reading)
            faults = [fault for fault in ranks.all_gather(earlier or own) if fault is not None]
            if faults:
                return self._act(describe(faults, ranks.size) + remark, streaks)
        streaks.skips = streaks.overflows = 0
        self._use.note_norms(reading.parameters, reading.norms)
        self._log_norms(reading, streaks)
        return True

    def _examine(self, reading: Reading) -> Fault | None:
        broken = gradient_norms.look_closer(reading)
        if broken or nonfinite_values(self._probe.totals):
            return Fault.of(self._run, self._probe, self._use, broken)
        return None

    def _act(self, message: str, streaks: _Streaks) -> bool:
        if self._action == 'raise':
            self._raise(message)
        if self._action == 'warn':
            self._warn_sparingly(message)
            return True
        self._restore_buffers()
        streaks.skips += 1
        if streaks.skips > MOST_SKIPS:
            self._raise(f'{message}\n  The {MOST_SKIPS} updates before it were skipped as well.')
        self._run.warn(f'GradChecker skips this update. {message}')
        return False

    def _raise(self, message: str) -> None:
        raise GradientError(f'{message}\n  The update was not applied. To find the layer, run '
                            f'`mm-trainhooks replay` on {self._run.work_dir}')

    def _warn_sparingly(self, message: str) -> None:
        """Once the weights are spoilt, every step has the same to say."""
        iteration = self._run.position.iter
        if iteration < self._quiet_until:
            self._unmentioned += 1
            return
        since = (f'\n  So were {self._unmentioned} more since the last such warning.'
                 if self._unmentioned else '')
        self._run.warn(f'GradChecker: {message}{since}')
        self._quiet_until, self._unmentioned = iteration + self._interval, 0

    def _log_norms(self, reading: Reading, streaks: _Streaks) -> None:
        scale = reading.scale or 1.0
        streaks.norm = math.hypot(*reading.norms) / scale
        if not self._probe.clips_by_norm:  # the stack then logs this very number
            self._scalars.record('grad_norm', math.hypot(
                *[each.norm for each in self._streaks.values()]))
        assert self._run.step is not None
        period = (self._run.step.position.iter + 1) // self._interval
        if period > streaks.period:
            streaks.period = period
            modules = main_modules(self._use.parameters)
            norms: dict[str, list[float]] = {}
            for parameter, norm in zip(reading.parameters, reading.norms):
                if id(parameter) in self._use.names:
                    norms.setdefault(modules[self._use.names[id(parameter)]], []).append(norm)
            for module, parts in norms.items():
                self._scalars.record_seldom(f'grad/{module}', math.hypot(*parts) / scale)
