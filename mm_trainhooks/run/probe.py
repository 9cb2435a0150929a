"""Splits the `step` phase into its parts."""
from __future__ import annotations

import functools
import inspect
import itertools
from abc import ABC, abstractmethod
from typing import Any, Callable

from torch.optim import Optimizer

from ..base.patching import Patches, class_names
from .events import Listener, Step
from .protocol import Run
from .taps import SKIP, tap

PARTS = ('to_device', 'forward', 'loss', 'backward', 'optimizer')
_IN_STEP = frozenset(('step', *PARTS))
_HOOK_POINTS = {'after_data_to_device': ('data_batch',), 'after_forward': ('losses',),
                'after_parse_loss': ('loss', 'log_vars'), 'after_backward': ()}


def scaler_of(owner: Any) -> Any:
    """The GradScaler of an optimizer wrapper or hook, if it has one that is on."""
    return next((value for value in vars(owner).values()
                 if 'GradScaler' in class_names(value) and value.is_enabled()), None)


class GradientWatcher(ABC):
    """`scaler` is the GradScaler that the gradients are still multiplied by, or None."""

    @abstractmethod
    def allows_update(self, optimizer: Optimizer, scaler: Any) -> bool:
        """It is asked before unscaling and clipping."""

    @abstractmethod
    def on_accumulated(self, optimizer: Optimizer, scaler: Any) -> None:
        """This step added to the optimizer's gradients, and leaves the update to a later one."""


class StepProbe(Listener):
    """Enters `to_device`, `forward`, `loss`, `backward` and `optimizer`, where it can tell them.

    Get it with `run.shared(StepProbe).hold(user)`, during set-up or later. What it cannot tell
    apart stays `step`. A part may come several times in a step, or not at all; on MMCV 1.x the
    last two come after `on_step_outputs`.
    """

    def __init__(self, run: Run) -> None:
        self.watchers: list[GradientWatcher] = []
        # Of this step: what the model returned, and the totals that are differentiated.
        self.terms: list[Any] = []
        self.totals: list[Any] = []
        self.clips_by_norm = False
        # Users' hook points may change the weights, so merely looking at a run must not set this.
        self.calls_hook_points = False
        self._run: Any = run
        self._patches = Patches()
        self._users: set[object] = set()
        self._attached = False
        self._stock = False  # whether each part is known to last until the next begins
        self._parses = False  # whether the last forward pass ended where we could see it
        self._hooks_seen = 0
        self._hook_points: dict[str, list[tuple[Callable[..., None], set[str]]]] = {}
        self._in_hooks = False
        self._accumulated: dict[Optimizer, Any] = {}  # with their scalers
        self._allowed: dict[Optimizer, bool] = {}  # the updates under way

    def hold(self, user: object) -> StepProbe:
        self._users.add(user)
        return self

    def let_go(self, user: object) -> None:
        """Between steps. A probe that nobody holds leaves the step untouched."""
        self._users.discard(user)
        if not self._users:
            self._patches.undo()
            self._attached = False

    def _attach(self) -> None:
        """Tap this stack's methods."""

    def on_step_begin(self, run: Run, step: Step) -> None:
        if self._users and not self._attached:  # only now: hooks replace modules as they start
            self._attached = True
            self._attach()
            self._parses = self._stock
        if self.calls_hook_points and len(run.hooks) != self._hooks_seen:
            self._find_hook_points()

    def on_step_end(self, run: Run, step: Step) -> None:
        self.terms.clear()
        self.totals.clear()
        self._allowed.clear()

    def on_close(self, run: Run) -> None:
        self._patches.undo()

    def _find_hook_points(self) -> None:
        hooks = self._run.hooks
        self._hooks_seen = len(hooks)
        self._hook_points = {point: [] for point in _HOOK_POINTS}
        for hook, (point, offered) in itertools.product(hooks, _HOOK_POINTS.items()):
            method = getattr(hook, point, None)
            if not callable(method):
                continue
            signature = inspect.signature(method)
            names = set(offered) & set(signature.parameters)
            try:
                signature.bind(None, **dict.fromkeys(names))
            except TypeError:  # it may have that name for another purpose
                self._run.warn(f'{type(hook).__name__}.{point}{signature} is not called as a hook '
                               f'point, which takes ({", ".join(("runner", *offered))}).')
            else:
                self._hook_points[point].append((method, names))

    def _call_hooks(self, point: str, **offered: Any) -> None:
        methods, run = self._hook_points.get(point), self._run
        if not methods:
            return
        phase = run.phase
        run.enter_phase('hooks')
        self._in_hooks = True
        try:
            for method, names in methods:
                wanted = {name: value for name, value in offered.items() if name in names}
                run.call(point, functools.partial(method, run.runner, **wanted))
        finally:
            self._in_hooks = False
        run.enter_phase(phase)

    def _tap(self, target: Any, name: str, before: Callable[..., Any],
             after: Callable[[Any], None] | None = None) -> None:
        tap(self._patches, target, name, before, after)

    @property
    def _in_step(self) -> bool:
        return self._run.step is not None and self._run.phase in _IN_STEP

    def _enter(self, phase: str) -> None:
        if self._run.phase != phase:
            self._run.enter_phase(phase)

    def _leave_part(self) -> None:
        if not self._stock:
            self._enter('step')

    def _transfer_begins(self, *args: Any, **kwargs: Any) -> bool:
        if self._run.step is None or self._run.phase != 'step':
            return False
        self._enter('to_device')
        return True

    def _transfer_ends(self, batch: Any) -> None:
        self._call_hooks('after_data_to_device', data_batch=batch)
        self._enter('forward' if self._parses else 'step')
        self._parses = self._stock

    def _parsing_begins(self, losses: Any = None, *args: Any, **kwargs: Any) -> bool:
        if not self._in_step:
            return False
        self._parses = True
        self.terms.append(losses)
        self._call_hooks('after_forward', losses=losses)
        self._enter('loss')
        return True

    def _parsing_ends(self, parsed: Any) -> None:
        loss, log_vars = parsed if isinstance(parsed, tuple) and len(parsed) == 2 else (None, None)
        self._call_hooks('after_parse_loss', loss=loss, log_vars=log_vars)
        self._leave_part()

    def _update_begins(self, optimizer: Optimizer, scaler: Any) -> Any:
        """Unscaling, clipping and stepping each call this; the first is the one that counts."""
        if optimizer not in self._allowed:
            self._accumulated.pop(optimizer, None)
            self._enter('optimizer')
            answers = [watcher.allows_update(optimizer, scaler) for watcher in self.watchers]
            self._allowed[optimizer] = all(answers)
        return True if self._allowed[optimizer] else SKIP

    def _report_accumulated(self) -> None:
        accumulated, self._accumulated = self._accumulated, {}
        for optimizer, scaler in accumulated.items():
            for watcher in self.watchers:
                watcher.on_accumulated(optimizer, scaler)
