"""What the parts of a model cost, as a tree: its rows, their choice, and their table."""
from __future__ import annotations

from typing import Any, Dict, Sequence

from ..base import units

# `name`, `label`, `kind`, `depth`; and for a step, with all that lies under it: seconds `forward`
# and `backward`, and bytes of `memory`. A tree is a list of them, each before those under it.
Row = Dict[str, Any]

_SLOWEST, _LARGEST = 14, 4


def seconds(row: Row) -> float:
    return row['forward'] + row['backward']


def children(rows: Sequence[Row], index: int) -> list[int]:
    depth, found = rows[index]['depth'], []
    for later in range(index + 1, len(rows)):
        if rows[later]['depth'] <= depth:
            break
        if rows[later]['depth'] == depth + 1:
            found.append(later)
    return found


def worth_showing(rows: Sequence[Row], always: set[str]) -> list[Row]:
    """The costliest, those named in `always`, and all that they lie under."""
    names = always | {row['name'] for row in (
        *sorted(rows, key=seconds)[-_SLOWEST:],
        *sorted(rows, key=lambda row: row['memory'])[-_LARGEST:])}
    shown: list[Row] = []
    for row in reversed(rows):
        if row['name'] in names or (shown and shown[-1]['depth'] > row['depth']):
            shown.append(row)
    return shown[::-1]


def dominant(rows: Sequence[Row]) -> Row:
    """The slowest part of the model, followed down while one piece is most of it."""
    index = 0
    while children(rows, index):
        slowest = max(children(rows, index), key=lambda child: seconds(rows[child]))
        under = sum(seconds(rows[child]) for child in children(rows, index))
        if seconds(rows[slowest]) < (seconds(rows[index]) / 2 if index
                                     else seconds(rows[0]) - under):
            break
        index = slowest
    return rows[index]


def title(row: Row, key: str = 'label') -> str:
    return f'{row[key]} ({row["kind"]})' if row['kind'] else row[key]


def table(rows: Sequence[Row]) -> list[list[str]]:
    return [['', 'forward', 'backward', 'share', 'memory'], *(
        ['  ' * row['depth'] + title(row), units.interval(row['forward']),
         units.interval(row['backward']), f'{seconds(row) / (seconds(rows[0]) or 1):.0%}',
         units.size(row['memory'])] for row in rows)]
