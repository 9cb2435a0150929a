"""The stack's log of scalars: a file with one JSON object a line."""
from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable, Iterator

from .journal import SOME_VALIDATION, Journal, Moment, Row

_ONLY = 'rows'
_STRETCH_BYTES = 1 << 18


class JsonLog(Journal):
    def files(self) -> dict[str, Path]:
        return {_ONLY: self.path} if self.path.is_file() else {}

    def file(self, key: str) -> Path:
        return self.path

    def key_for_joined(self, sources: list[Path]) -> str:
        return _ONLY


def json_rows(moment_of: Callable[[dict[str, Any]], Moment | None], path: Path,
              wanted_until: Moment) -> Iterator[Row]:
    """A launch writes its rows in order, so the last of a stretch speaks for all of them."""
    def read(line: bytes) -> Row | None:
        try:
            row = json.loads(line)
        except ValueError:  # torn by a kill
            return None
        return (moment_of(row), line.rstrip() + b'\n') if isinstance(row, dict) else None

    with open(path, 'rb') as file:
        for number, stretch in enumerate(iter(lambda: file.readlines(_STRETCH_BYTES), [])):
            # The first has the header, and the last perhaps half a row.
            last = read(stretch[-1]) if number and stretch[-1].endswith(b'\n') else None
            if last and last[0] and SOME_VALIDATION < last[0] < wanted_until:
                yield last[0], b''.join(stretch)
            else:
                yield from filter(None, map(read, stretch))
