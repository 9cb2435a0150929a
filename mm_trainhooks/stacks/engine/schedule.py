"""Brings freshly built parameter schedulers to a position, when the saved ones no longer apply."""
from __future__ import annotations

import warnings
from typing import Any, Sequence

from ...run.events import Position


def flatten(schedulers: Any) -> list[Any]:
    """Lists schedulers or their states, which an OptimWrapperDict has as a dict of lists."""
    if isinstance(schedulers, dict):
        return [scheduler for group in schedulers.values() for scheduler in group]
    return list(schedulers or ())


def spans(states: Sequence[dict[str, Any]]) -> list[tuple[Any, ...]]:
    return [tuple(state.get(key) for key in ('param_name', 'by_epoch', 'begin', 'end'))
            for state in states]


def needs_metrics(scheduler: Any) -> bool:
    return getattr(scheduler, 'need_val_args', False)


def fast_forward(schedulers: Sequence[Any], position: Position, epoch_length: int) -> None:
    """Step as ParamSchedulerHook would have: each value is computed from the one before it."""
    by_iter = [scheduler for scheduler in schedulers if not scheduler.by_epoch]
    by_epoch = [scheduler for scheduler in schedulers
                if scheduler.by_epoch and not needs_metrics(scheduler)]

    def step(group: Sequence[Any], times: int) -> None:
        for _ in range(times if group else 0):
            for scheduler in group:
                scheduler.step()

    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # about stepping before the optimizer
        for _ in range(position.epoch):
            step(by_iter, epoch_length)
            step(by_epoch, 1)
        step(by_iter, position.iter - position.epoch * epoch_length)


def restore_plateaus(schedulers: Sequence[Any], saved: Sequence[dict[str, Any]]) -> bool:
    """Their past depends on scores that cannot be replayed. True if there were any."""
    pairs = list(zip(filter(needs_metrics, schedulers),
                     (state for state in saved if 'num_bad_epochs' in state)))
    for scheduler, state in pairs:
        scheduler.load_state_dict({key: state[key] for key in (
            'best', 'num_bad_epochs', 'cooldown_counter', 'last_step', '_global_step')})
    return bool(pairs)
