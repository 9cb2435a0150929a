"""Plots as HTML and SVG. Every text is escaped here."""
from __future__ import annotations

import itertools
import math
from html import escape
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from ...base import units
from ..series import Point, mean, not_finite

_WIDTH, _HEIGHT = 520, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 24, 10, 24
_LOG_SCALE_RATIO = 100


class Slice(NamedTuple):
    color: str
    label: str
    value: float
    text: str


class Mark(NamedTuple):
    """Something that happened in a run. Every plot shows it."""

    kind: str  # 'stop' is a dashed line, 'finding' a dotted one, and 'incident' a band
    first: int
    last: int
    label: str


class Axis(NamedTuple):
    """The iterations that all plots of a page share."""

    first: int
    last: int
    marks: Sequence[Mark]


def section(title: str, note: str, body: str) -> str:
    """Empty if there is no body."""
    return body and (f'<section><h2>{escape(title)} <small>{escape(note)}</small></h2>{body}'
                     '</section>')


def legend(colors: Mapping[str, str]) -> str:
    return ''.join(f'<span class="legend"><b class="key" style="background:{color}"></b>'
                   f'{escape(label)}</span> ' for label, color in colors.items())


def stacked_bar(slices: Sequence[Slice], full: float) -> str:
    return '<div class="stack">' + ''.join(
        f'<i style="width:{100 * each.value / full:.2f}%;background:{each.color}" '
        f'title="{escape(each.label)}: {escape(each.text)}"></i>' for each in slices) + '</div>'


def breakdown(slices: Sequence[Slice]) -> str:
    full = sum(each.value for each in slices)
    return stacked_bar(slices, full) + '<table>' + ''.join(
        f'<tr><td><b class="key" style="background:{each.color}"></b>{escape(each.label)}</td>'
        f'<td>{escape(each.text)}</td><td>{each.value / full:.0%}</td></tr>'
        for each in slices) + '</table>'


def bars(rows: Iterable[tuple[str, Sequence[Slice]]]) -> str:
    totals = [(name, slices, sum(each.value for each in slices)) for name, slices in rows]
    full = max(total for _, _, total in totals) or 1
    return '<table class="bars">' + ''.join(
        f'<tr><td title="{escape(name)}">{escape(name)}</td><td>{stacked_bar(slices, full)}</td>'
        f'<td>{units.interval(total)}</td></tr>' for name, slices, total in totals) + '</table>'


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough),
               least_step)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


class _Frame:
    """Iterations across, and values up."""

    def __init__(self, axis: Axis, low: float, high: float, log: bool = False) -> None:
        self._first, self._last, self._marks = axis
        self._log = log
        self._low, self._high = (math.log10(low), math.log10(high)) if log else (low, high)
        margin = 0.04 * (self._high - self._low)
        if margin <= 1e-7 * abs(self._high):  # a constant, up to rounding
            margin = 0.04 * abs(self._high) or 1
        self._high += margin
        self._low -= margin if low else 0

    def x(self, iteration: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (iteration - self._first)
                     / (self._last - self._first), 1)

    def y(self, value: float) -> float:
        height = ((math.log10(value) if self._log else value) - self._low) / (
            self._high - self._low)
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * max(min(height, 1), 0), 1)

    def draw(self, title: str, shapes: str, describe: Callable[[float], str]) -> str:
        values = _ticks(self._low, self._high, least_step=self._log)
        grid = ''.join(
            f'<path class="grid" d="M{_LEFT} {self.y(value)}H{_WIDTH - _RIGHT}"/>'
            f'<text x="{_LEFT - 6}" y="{self.y(value) + 4}" text-anchor="end">'
            f'{escape(describe(value)) if value else 0}</text>'
            for value in ([10.0 ** value for value in values] if self._log else values))
        axis = ''.join(f'<text x="{self.x(tick)}" y="{_HEIGHT - 6}" text-anchor="middle">'
                       f'{tick:,.0f}</text>' for tick in _ticks(self._first, self._last, 1))
        return (f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
                f'{grid}{axis}{shapes}{"".join(map(self._mark, self._marks))}</svg>')

    def _mark(self, mark: Mark) -> str:
        if mark.first > self._last or mark.last < self._first:
            return ''
        title = f'<title>{escape(mark.label)}</title>'
        if mark.kind != 'incident':
            return (f'<path class="{mark.kind}" d="M{self.x(mark.first)} {_TOP}'
                    f'V{_HEIGHT - _BOTTOM}">{title}</path>')
        left = self.x(max(mark.first - 1, self._first))
        width = max(self.x(min(mark.last, self._last)) - left, 2)
        return (f'<rect class="incident" x="{left}" y="{_TOP}" width="{width:.1f}" '
                f'height="{_HEIGHT - _TOP - _BOTTOM}">{title}</rect>')


def _by_launch(points: Sequence[Point]) -> list[list[Point]]:
    return [list(group) for _, group in itertools.groupby(points, lambda point: point['launch'])]


def _polylines(frame: _Frame, points: Sequence[Point], name: str, unit: int = 1,
               style: str = '') -> str:
    drawn = ''
    for launch in _by_launch(points):
        places = [f'{frame.x((point["first"] + point["last"]) / 2)},{frame.y(value / unit)}'
                  for point, value in ((point, mean(point, name)) for point in launch)
                  if value is not None]
        drawn += (f'<polyline{style} '
                  f'points="{" ".join(places * 2 if len(places) == 1 else places)}"/>')
    return drawn


def curves(title: str, points: Sequence[Point], colors: Mapping[str, str], axis: Axis,
           dots: bool = False) -> str:
    """A line for each name in `colors`. Empty if none of them was ever recorded."""
    values = [value for value in (mean(point, name) for point in points for name in colors)
              if value is not None]
    if not values:
        return ''
    low, high = min(values), max(values)
    frame = _Frame(axis, low, high, log=low > 0 and high > _LOG_SCALE_RATIO * low and not dots)
    shapes = ''
    for name, color in colors.items():
        shapes += _polylines(frame, points, name, style=f' style="stroke:{color}"')
        for point in points if dots else ():
            value = mean(point, name) or 0
            shapes += (f'<circle cx="{frame.x(point["last"])}" cy="{frame.y(value)}" r="3" '
                       f'style="fill:{color}"><title>{value:.4g} after iteration '
                       f'{point["last"]:,}</title></circle>')
        shapes += ''.join(
            f'<circle cx="{frame.x(point["last"])}" cy="{_TOP}" r="3"><title>not finite in '
            f'iterations {point["first"]:,} to {point["last"]:,}</title></circle>'
            for point in points if point.get('nonfinite') or not_finite(name) in point['sums'])
    return frame.draw(title, shapes, lambda value: f'{value:.4g}')


def sizes(title: str, points: Sequence[Point], colors: Mapping[str, str], axis: Axis) -> str:
    """A line for each name in `colors`, whose values are bytes."""
    high = max(mean(point, name) or 0 for point in points for name in colors)
    unit = 1 << (30 if high >= 2 << 30 else 20)  # so that the ticks are round
    frame = _Frame(axis, 0, high / unit)
    drawn = ''.join(_polylines(frame, points, name, unit, f' style="stroke:{color}"')
                    for name, color in colors.items())
    return frame.draw(title, drawn, lambda value: f'{value:g} {"MG"[unit > 1 << 20]}iB')


def layers(title: str, points: Sequence[Point], colors: Mapping[str, str], axis: Axis) -> str:
    """The phases on top of one another. The scale leaves out the tallest few points."""
    totals = sorted(mean(point, 'time') or 0 for point in points)
    frame = _Frame(axis, 0, min(totals[-1], 1.5 * totals[int(0.95 * (len(totals) - 1))]))
    drawn = ''
    for launch in _by_launch(points):
        heights, shapes = [0.0] * len(launch), []
        for phase, color in colors.items():
            # Over all steps of the point: a phase such as the optimizer's may skip some.
            seconds = [point['sums'].get(phase, [0])[0] / point['sums']['time'][1]
                       for point in launch]
            if any(seconds):
                heights = [below + own for below, own in zip(heights, seconds)]
                outline = ''.join(f'V{frame.y(height)}H{frame.x(point["last"])}'
                                  for point, height in zip(launch, heights))
                shapes.append(f'<path fill="{color}" d="M{frame.x(launch[0]["first"] - 1)} '
                              f'{frame.y(0)}{outline}V{frame.y(0)}Z"/>')
        drawn += ''.join(reversed(shapes))
    return frame.draw(title, drawn, units.interval)
