"""The stack's log of scalars: a file with one JSON object a line."""
from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable, Iterator

from .journal import Journal, Moment, Row

_ONLY = 'rows'


class JsonLog(Journal):
    def files(self) -> dict[str, Path]:
        return {_ONLY: self.path} if self.path.is_file() else {}

    def file(self, key: str) -> Path:
        return self.path

    def key_for_joined(self, sources: list[Path]) -> str:
        return _ONLY


class JsonRows:
    def __init__(self, path: Path, moment_of: Callable[[dict[str, Any]], Moment | None]) -> None:
        self._path, self._moment_of = path, moment_of

    def __iter__(self) -> Iterator[Row]:
        with open(self._path, 'rb') as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:  # torn by a kill
                    continue
                if isinstance(row, dict):
                    yield self._moment_of(row), line.rstrip() + b'\n'
