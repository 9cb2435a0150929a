"""The part of the page that shows how training goes, whether or not it was timed."""
from __future__ import annotations

import math
import re
from html import escape
from typing import Mapping, NamedTuple, Sequence

from ..series import Point
from . import charts
from .charts import Mark, section
from .curves import Scores

_COLORS = ('#3b76c4', '#e8833a', '#59a14f', '#b07aa1', '#edc948', '#76b7b2')
_MOST_SCORES = 12


class Training(NamedTuple):
    """What the command has gathered from the run's log and its other files."""

    headline: str
    facts: Mapping[str, str]  # short ones, for the top of the page
    rows: Sequence[tuple[str, str]]  # as `status` prints them
    points: Sequence[Point]
    last_row: Mapping[str, float]
    scores: Scores
    metric: str | None
    marks: Sequence[Mark]


def rows(training: Training) -> str:
    body = ''.join(f'<tr><th>{escape(label)}</th><td>{escape(text)}</td></tr>'
                   for label, text in training.rows)
    return section('The run', '', body and f'<table class="rows">{body}</table>')


def _largest_losses(training: Training) -> dict[str, str]:
    """Returns their colors. A run with one loss logs it twice, also as the total."""
    terms = [name for name in training.last_row if 'loss' in name and name != 'loss']
    terms.sort(key=lambda name: -abs(training.last_row[name]))
    return dict(zip(terms, _COLORS)) if len(terms) > 1 else {}


def _rate_name(training: Training) -> str:
    return min((name for name in training.last_row if re.search(r'(^|[/_])lr$', name)), key=len,
               default='lr')


def _score_curve(training: Training, axis: charts.Axis) -> str:
    name = training.metric or ''
    points = [{'launch': 0, 'first': iteration, 'last': iteration, 'sums': {name: [each[name], 1]}}
              for iteration, each in training.scores.items()
              if math.isfinite(each.get(name, math.nan))]
    return charts.curves(name, points, {name: _COLORS[2]}, axis, dots=True)


def _last_scores(training: Training) -> str:
    if not training.scores:
        return ''
    iteration, scores = list(training.scores.items())[-1]
    cells = [f'<tr><td title="{escape(name)}">{escape(name)}</td><td>{scores[name]:.4g}</td></tr>'
             for name in sorted(scores, key=lambda name: name != training.metric)]
    body, rest = (f'<table class="scores">{"".join(part)}</table>'
                  for part in (cells[:_MOST_SCORES], cells[_MOST_SCORES:]))
    if len(cells) > _MOST_SCORES:
        body += f'<details><summary>{len(cells) - _MOST_SCORES} more</summary>{rest}</details>'
    return section('Last scores', f'after iteration {iteration:,}', body) if len(cells) > 1 else ''


def curves(training: Training, timed: Sequence[Point], axis: charts.Axis) -> list[str]:
    """`timed` are the points of the timing files. They serve if the log lacks a curve."""
    def plot(title: str, name: str, timed_name: str = '') -> str:
        return section(title, '', charts.curves(title, training.points, {name: _COLORS[0]}, axis)
                       or charts.curves(title, timed, {timed_name: _COLORS[0]}, axis))

    terms = _largest_losses(training)
    return [
        plot('Loss', 'loss', 'total_loss'),
        section('Score', training.metric or '', _score_curve(training, axis)),
        section('Largest parts of the loss', '',
                charts.curves('Losses', training.points, terms, axis) + charts.legend(terms)),
        plot('Learning rate', _rate_name(training)),
        plot('Gradient norm', 'grad_norm', 'grad_norm'),
        _last_scores(training)]
