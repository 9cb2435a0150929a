"""The report for a terminal."""
from __future__ import annotations

import textwrap
from typing import Iterable, Mapping

from ...base import units
from ...base.arguments import describe_duration
from .. import parts, phases
from .history import History
from .verdict import findings

_ROWS = 5
_MOST_RANKS = 16


def _printable(text: str) -> str:
    return ''.join(letter if letter.isprintable() or letter == '\n' else '?' for letter in text)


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
    return [[phases.WALL[kind], describe_duration(round(seconds, 3)),
             f'{seconds / sum(wall.values()):.0%}'] for kind, seconds in wall.items()]


def slowest_ranks(history: History, most: int) -> list[int]:
    """In order of rank. The slowest are those that wait least for the others."""
    def waits(rank: int) -> float:
        return sum(history.rank_means[rank].get(phase, 0) for phase in ('sync', 'loss'))

    return sorted(sorted(history.ranks, key=waits)[:most])


def render(history: History) -> str:
    sections = ['\n'.join([finding.headline, *textwrap.wrap(
        finding.advice, 98, initial_indent='  ', subsequent_indent='  ', break_on_hyphens=False)])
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
    for title, costs in (('Slowest transforms, a sample', history.transforms),
                         ('Slowest operators, a profiled step', history.operators)):
        if costs:
            sections.append(_section(title + history.profile_note, (
                [name[:70], units.interval(seconds)] for name, seconds in costs[:_ROWS])))
    if history.launches:
        count = len(history.launches)
        sections.append(_section(f'Wall time of {count} launch{"es" * (count > 1)}',
                                 wall_rows(history.wall)))
    return _printable('\n\n'.join(sections))
