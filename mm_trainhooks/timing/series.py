"""A run's curves in bounded space: the longer it gets, the more iterations share a point."""
from __future__ import annotations

import math
from typing import Any, Dict

# {'launch', 'first', 'last', 'sums': {name: [sum, count]}}, and 'nonfinite' if any value was.
Point = Dict[str, Any]

MOST_POINTS = 400


class Series:
    def __init__(self, points: list[Point] | None = None, width: int = 1) -> None:
        self.points = points or []
        self.width = width
        self._most = max(MOST_POINTS, len(self.points))

    def add(self, launch: int, iteration: int, values: dict[str, float]) -> None:
        point = self.points[-1] if self.points else None
        if point is None or not self._holds(point, launch, iteration):
            if len(self.points) >= self._most:
                self._coarsen()
            point = {'launch': launch, 'first': iteration, 'last': iteration, 'sums': {}}
            self.points.append(point)
        point['last'] = iteration
        sums = point['sums']
        if not math.isfinite(sum(values.values())):
            point['nonfinite'] = True
            values = {name: value for name, value in values.items() if math.isfinite(value)}
        for name, value in values.items():
            if name in sums:
                total = sums[name]
                total[0] += value
                total[1] += 1
            else:
                sums[name] = [value, 1]

    def _holds(self, point: Point, launch: int, iteration: int) -> bool:
        return point['launch'] == launch and (
            (point['first'] - 1) // self.width == (iteration - 1) // self.width)

    def _coarsen(self) -> None:
        self.width *= 2
        merged: list[Point] = []
        for point in self.points:
            if merged and self._holds(merged[-1], point['launch'], point['first']):
                _absorb(merged[-1], point)
            else:
                merged.append(point)
        self.points = merged
        # Points of two launches never merge, so each launch has room for one more.
        self._most = MOST_POINTS + len({point['launch'] for point in merged})


def _absorb(point: Point, later: Point) -> None:
    point['last'] = later['last']
    if later.get('nonfinite'):
        point['nonfinite'] = True
    for name, (value, count) in later['sums'].items():
        total = point['sums'].setdefault(name, [0.0, 0])
        total[0] += value
        total[1] += count


def not_finite(name: str) -> str:
    """The name under which a point counts the values of `name` that were NaN or infinite."""
    return f'{name} is not finite'


def mean(point: Point, name: str) -> float | None:
    total = point['sums'].get(name)
    return None if total is None else total[0] / total[1]
