"""Says where `verify` stopped, and what of the schedule it did not reach."""
from __future__ import annotations

from .differences import Trace
from .itinerary import Itinerary


def describe_stop(trace: Trace, stop: int, route: Itinerary, validated: bool) -> str:
    """`stop` counts the steps before it; `validated`: a validation came just before."""
    text = f'after iteration {stop}'
    if validated and stop == route.opening:
        return f'{text} and a validation'
    epoch = trace.ranks[0][stop - 1]['epoch'] + 1
    return f'{text}, in the last epoch' if epoch == route.max_epochs else text


def not_reached(trace: Trace, stops: list[str], route: Itinerary) -> list[str]:
    gaps = []
    if len(trace) < route.max_iters:
        gaps.append(f'hooks that first act in iterations {len(trace) + 1} to {route.max_iters}')
    trained = {step['epoch'] + 1 for step in trace.ranks[0]}
    untrained = [epoch for epoch in range(1, (route.max_epochs or 0) + 1) if epoch not in trained]
    if untrained:
        span = (f'epoch {untrained[0]}' if len(untrained) == 1
                else f'epochs {untrained[0]} to {untrained[-1]}')
        gaps.append(f'training in {span}, of which only the hooks ran'
                    if route.max_epochs in trained else span)
    if route.max_epochs and not any('last epoch' in stop for stop in stops):
        gaps.append('a stop in the last epoch')
    if not any('validation' in stop for stop in stops):
        gaps.append('a stop right after a validation')
    return gaps
