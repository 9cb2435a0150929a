"""The one reader of the small JSON files that lie beside a run's checkpoints.

`read` is strict, for a file that decides training. `read_or_empty` is for a file that only
reports; the job that owns such a file calls `set_aside` before it writes a new one.
"""
from __future__ import annotations

import itertools
import json
import logging
import os
import re
import stat
from pathlib import Path
from typing import Any, Callable

from . import shapes

MOST_BYTES = 32 << 20
MOST_LEVELS = 32
_MOST_DIGITS = 4300  # as from Python 3.11 on; before that, a long number can take hours to read
_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{}]+')

Warn = Callable[[str], object]


class DamagedFileError(ValueError):
    """The message names the file and the fault, and has no full stop."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(path, why)
        self.path, self.why = path, why

    def __str__(self) -> str:
        return f'{self.path} is damaged: {self.why}'


class NewerFormatError(ValueError):
    """The file is from a later version of this package."""


def read(path: Path, shape: Any = dict, newest: int | None = None) -> dict[str, Any] | None:
    """Returns the JSON object in the file, or None if there is no such file.

    Raises `DamagedFileError` if the file is beyond the limits above, is not a JSON object, gives a
    key twice, or does not fit `shape` (see `shapes.py`). Raises `NewerFormatError` if its "format"
    is above `newest`. An error of the file system is raised as it is, since the file may be sound.
    """
    try:
        value = _parse(_text(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise DamagedFileError(path, f'it is not valid JSON ({error})') from None
    except ValueError as error:
        raise DamagedFileError(path, str(error)) from None
    version = value.get('format')
    if newest is not None and type(version) is int and version > newest:
        raise NewerFormatError(f'{path} has format {version}, and this version of mm_trainhooks '
                               f'reads formats up to {newest}')
    fault = shapes.fault(value, shape)
    if fault:
        raise DamagedFileError(path, fault)
    return value


def read_or_empty(path: Path, shape: Any = dict) -> dict[str, Any]:
    """Works like `read`, but a file that is missing, damaged or unreadable counts as empty."""
    try:
        return read(path, shape) or {}
    except (DamagedFileError, OSError):
        return {}


def set_aside(error: DamagedFileError, effect: str, warn: Warn | None = None) -> None:
    """Renames the damaged file, and warns. `effect` is a sentence that says what is lost."""
    names = (f'{error.path}.damaged{f".{count}" if count else ""}' for count in itertools.count())
    name = next(name for name in names if not os.path.lexists(name))
    try:
        os.rename(error.path, name)
        outcome = f'It was renamed to {os.path.basename(name)}.'
    except OSError as failure:
        outcome = f'It could not be renamed ({failure.strerror}).'
    (warn or logging.getLogger('mm_trainhooks').warning)(f'{error}. {outcome} {effect}')


def _text(path: Path) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
        raise ValueError('it is not a regular file')
    with open(path, 'rb') as file:
        if os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise ValueError(f'it is larger than {MOST_BYTES >> 20} MiB')
        data = file.read()
    return data.decode(json.detect_encoding(data), 'surrogatepass')


def _parse(text: str) -> dict[str, Any]:
    # The levels are counted first, because the parser calls itself for each of them.
    steps = (1 if bracket in '[{' else -1 for bracket in _ALL_BUT_BRACKETS.sub('', text))
    if any(level > MOST_LEVELS for level in itertools.accumulate(steps)):
        raise ValueError(f'it is nested more than {MOST_LEVELS} levels deep')
    value = json.loads(text, object_pairs_hook=_object, parse_int=_whole_number)
    if not isinstance(value, dict):
        raise ValueError('it does not hold a JSON object')
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f'the key {json.dumps(key[:40])} is given twice')
        found[key] = value
    return found


def _whole_number(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f'it has a number of more than {_MOST_DIGITS} digits')
    return int(digits)
