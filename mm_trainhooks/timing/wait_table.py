"""Words for the waits that `profiler/waits.py` has counted."""
from __future__ import annotations

from typing import Any, Dict

Waits = Dict[str, Any]  # as in `profile.json`

TITLE = 'Waits for the device'


def total(waits: Waits) -> str:
    return f'{"" if waits["whole"] else "at least "}{waits["total"]:,}'


def note(waits: Waits) -> str:
    return f'{total(waits)} in a step' + ('' if waits['measured'] else ', if it runs on a GPU')


def place(line: dict[str, Any]) -> str:
    return f'{line["file"]}:{line["line"]}'


def calls(line: dict[str, Any]) -> str:
    return ' > '.join([*reversed(line['callers']), line['function']])


def text(waits: Waits, most: int | None = None) -> str:
    return '\n'.join([f'{TITLE}: {note(waits)}', *(
        f'{line["count"]:>7,}  {place(line)}, in {line["function"]}\n{"":11}{line["source"]}'
        for line in waits['lines'][:most])])
