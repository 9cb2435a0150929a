"""The stack's log of scalars: a file with one JSON object a line."""
from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Callable, Iterator

from .journal import Journal, Moment, Row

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
    """A launch writes its rows in order, so a training row speaks for all before it."""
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
            if last and last[0] and not last[0][1] and last[0] < wanted_until:
                yield last[0], b''.join(stretch)
            else:
                yield from filter(None, map(read, stretch))


def rows_backwards(path: Path, size: int) -> Iterator[dict[str, Any]]:
    """Yields the rows in the first `size` bytes."""
    if not size:
        return
    with open(path, 'rb') as file:
        rest = b''
        while size:
            start = file.seek(max(size - _STRETCH_BYTES, 0))
            lines, size = (file.read(size - start) + rest).split(b'\n'), start
            rest = lines.pop(0) if start else b''
            for line in reversed(lines):
                with contextlib.suppress(ValueError):  # torn by a kill
                    row = json.loads(line)
                    if isinstance(row, dict):
                        yield row
