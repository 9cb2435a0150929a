"""Quantities as people read them."""
from __future__ import annotations


def number(value: float) -> str:
    return f'{value:,.0f}' if abs(value) >= 99.95 else f'{value:.3g}'


def interval(seconds: float) -> str:
    if seconds >= 0.9995:
        return f'{number(seconds)} s'
    return f'{number(seconds * 1e3)} ms' if seconds >= 1e-4 else f'{seconds * 1e3:.3f} ms'


def size(count: float) -> str:
    for unit, shift in (('GiB', 30), ('MiB', 20), ('KiB', 10)):
        if abs(count) >= 1 << shift:
            return f'{number(count / (1 << shift))} {unit}'
    return f'{count:.0f} B'


def table(rows: list[list[str]]) -> str:
    """The first column is set left, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return '\n'.join('  '.join([row[0].ljust(widths[0]), *(
        cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))]).rstrip() for row in rows)
