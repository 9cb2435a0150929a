"""The report for a terminal."""
from __future__ import annotations

import textwrap
from typing import Iterable, Mapping, Sequence

from ...base import units
from ...base.arguments import describe_duration
from ...base.text import printable
from .. import parts, phases, wait_table
from .history import History
from .verdict import findings

_ROWS = 5
_MOST_RANKS = 16


def not_timed(history: History) -> str:
    if history.launches or history.left_out:  # the run has the timer already
        return 'No step times are stored. A job writes them every 30 s, and when it stops.'
    return ('No step has been timed. If the job has `RecommendedHooks` or `IterationTimer`, it has '
            'not begun to train yet. Otherwise add one to `custom_hooks`, or run '
            '`mm-trainhooks profile`.')


def _section(title: str, rows: Iterable[list[str]]) -> str:
    return f'{title}\n{textwrap.indent(units.table(list(rows)), "  ")}'


def facts(history: History) -> dict[str, str]:
    launch = history.launch
    return {
        'a step': units.interval(history.step_seconds),
        'samples a second': units.number(history.samples_per_second),
        'peak memory': units.size(history.peak_memory),
        'steps timed': f'{launch["steps"]:,}',
    }


def wall_rows(wall: Mapping[str, float]) -> list[list[str]]:
    labels = phases.WALL if wall.keys() & phases.STARTUP else {**phases.WALL,
                                                               'starting': 'starting up'}
    return [[labels[kind], describe_duration(round(seconds, 3)),
             f'{seconds / sum(wall.values()):.0%}'] for kind, seconds in wall.items()]


def slowest_ranks(history: History, most: int) -> list[int]:
    """Returns the ranks that wait least for the others, in order of rank."""
    def waits(rank: int) -> float:
        return sum(history.rank_means[rank].get(phase, 0) for phase in ('sync', 'loss'))

    return sorted(sorted(history.ranks, key=waits)[:most])


def render(history: History, rows: Sequence[tuple[str, str]]) -> str:
    """`rows` are the labels and texts that `status` prints."""
    sections = ['\n'.join([finding.headline, *textwrap.wrap(
        finding.advice, 98, initial_indent='  ', subsequent_indent='  ', break_on_hyphens=False,
        break_long_words=False)])
        for finding in findings(history)]
    if history.launch:
        sections.append(_section(
            ', '.join(f'{value} {label}' for label, value in facts(history).items()),
            ([phases.STEP[phase], units.interval(seconds), f'{seconds / history.step_seconds:.0%}']
             for phase, seconds in history.means.items())))
    if len(history.ranks) > 1:
        sections.append(_section('Ranks', [['', *history.means], *(
            [f'rank {rank}', *(units.interval(history.rank_means[rank].get(phase, 0))
                               for phase in history.means)]
            for rank in slowest_ranks(history, _MOST_RANKS))]))
    if history.parts:
        sections.append(_section(f'Parts of the model, a profiled step{history.profile_note}',
                                 parts.table(history.parts)))
    if history.waits:
        sections.append(wait_table.text(history.waits, _ROWS))
    for title, costs in (('Slowest transforms, a sample', history.transforms),
                         ('Slowest operators, a profiled step', history.operators)):
        if costs:
            sections.append(_section(title + history.profile_note, (
                [name[:70], units.interval(seconds)] for name, seconds in costs[:_ROWS])))
    if history.launches:
        count = len(history.launches)
        sections.append(_section(f'Wall time of {count} launch{"es" * (count > 1)}',
                                 wall_rows(history.wall)))
    if rows:
        sections.append('\n'.join(['The run', *(f'  {label + ":":<13}{text}'
                                               for label, text in rows)]))
    if not history.launch:
        sections.append(not_timed(history))
    return printable('\n\n'.join(sections))
