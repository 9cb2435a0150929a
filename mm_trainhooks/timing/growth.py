"""Tells memory that keeps growing from memory that swings, steps up once, or levels off."""
from __future__ import annotations

from collections import deque
from typing import NamedTuple

LEAST_GROWTH = 128 << 20
_LEAST_READINGS = 20
_MOST_READINGS = 2560
_BLOCKS = 5
_LEAST_OF_MEAN_RISE = 0.5


class Trend(NamedTuple):
    grown: int  # bytes
    since: float
    seconds: float

    @property
    def rate(self) -> float:
        return self.grown / self.seconds


class Readings:
    def __init__(self) -> None:
        self._readings: deque[tuple[int, float]] = deque(maxlen=_MOST_READINGS)

    def add(self, moment: float, held: int) -> None:
        self._readings.append((held, moment))

    def change_since(self, moment: float) -> float:
        """Returns the change in bytes per second."""
        (first, began), (last, ended) = next(
            each for each in self._readings if each[1] >= moment), self._readings[-1]
        return (last - first) / (ended - began) if ended > began else 0

    def trend(self) -> Trend | None:
        """Over the shortest recent stretch that shows one, since a leak may begin late.

        The stretch is cut into blocks, and the lowest reading of each must lie well above that of
        the one before. A batch in flight or a validation raises no block's lowest reading.
        """
        readings, length = list(self._readings), _LEAST_READINGS
        while length <= len(readings):
            size = length // _BLOCKS
            floors = [min(readings[start:start + size])
                      for start in range(len(readings) - length, len(readings), size)]
            (first, began), (last, ended) = floors[0], floors[-1]
            least = _LEAST_OF_MEAN_RISE * (last - first) / (_BLOCKS - 1)
            if last - first >= LEAST_GROWTH and all(
                    later[0] - earlier[0] >= least for earlier, later in zip(floors, floors[1:])):
                return Trend(last - first, began, ended - began)
            length *= 2
        return None
