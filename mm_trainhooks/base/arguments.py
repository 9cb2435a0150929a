"""Checks for what users write in configs. Each error gives the name, the value and a fix."""
from __future__ import annotations

import contextlib
import math
import numbers
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Sequence

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: 'ms', 1: 's sec secs second seconds', 60: 'm min mins minute minutes',
        3600: 'h hr hrs hour hours', 86400: 'd day days'}.items()
    for name in names.split()}
_NUMBER = r'(\d+(?:\.\d*)?|\.\d+)'
_AMOUNT = re.compile(_NUMBER + r'\s*([a-z]+)[\s,]*')
_CLOCK = re.compile(r'(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)')
_FLAGS = {word: truth for truth, words in ((True, 'true yes on 1'), (False, 'false no off 0'))
          for word in words.split()}
_URL = re.compile(r'([\w-]+:)?[a-zA-Z][\w+.-]+://')


class UsageError(Exception):
    """A mistake in a command. It is shown as one message, without a traceback."""


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def unquoted(value: Any) -> Any:
    """The number that a string spells, as from a shell variable or from YAML; else `value`."""
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def _parse_seconds(text: str) -> float | None:
    clock = _CLOCK.fullmatch(text)
    if clock:
        return float(sum(int(part or 0) * unit
                         for part, unit in zip(clock.groups(), (86400, 3600, 60, 1))))
    amounts = _AMOUNT.findall(text)
    if amounts and not _AMOUNT.sub('', text) and all(unit in _UNITS for _, unit in amounts):
        return sum(float(number) * _UNITS[unit] for number, unit in amounts)
    return None


def duration(name: str, value: Any, examples: str = "'15m', '3h50m' or '03:50:00'") -> float:
    """Returns the duration in seconds."""
    seconds = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif _is_number(unquoted(value)):
        seconds = float(value)
    elif isinstance(value, str):
        text = value.strip().lower()
        pair = re.fullmatch(r'(\d+):(\d+)', text)
        if pair:
            first, second = map(int, pair.groups())
            raise ValueError(f"{name}={value!r} is ambiguous; write '{first}h{second}m' "
                             f"or '{first}m{second}s'")
        seconds = _parse_seconds(text)
    if seconds is None:
        raise ValueError(f'{name}={value!r} is not a duration; try {examples}')
    if not 0 < seconds < math.inf:
        raise ValueError(f'{name}={value!r} must be longer than zero and finite; try {examples}')
    return seconds


class Period(NamedTuple):
    iterations: int | None = None
    seconds: float | None = None
    remark: str | None = None  # for the log, if the value may have been meant otherwise


def period(name: str, value: Any) -> Period:
    """An int counts iterations; anything else is a duration, or None for never."""
    number = unquoted(value)
    if value is None:
        return Period()
    if isinstance(number, numbers.Integral):
        return Period(iterations=whole_number(name, value))
    seconds = duration(name, value, "'15m' or 500")
    if not (_is_number(number) and seconds.is_integer()):
        return Period(seconds=seconds)
    return Period(seconds=seconds, remark=(
        f'{name}={value!r} is a float, so it counts seconds. Write {seconds:.0f} for iterations, '
        f"or '{seconds:.0f}s' for seconds."))


def describe_duration(seconds: float) -> str:
    if seconds < 60:
        return f'{seconds:.3g}s'
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return ''.join(f'{n}{unit}' for n, unit in zip((days, hours, minutes, rest), 'dhms') if n)


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    number = unquoted(value)
    whole = _is_number(number) and math.isfinite(number) and number == int(number)
    if not whole or number < least or (most is not None and number > most):
        span = f'{least} or more' if most is None else f'from {least} to {most}'
        raise ValueError(f'{name}={value!r} is not allowed; give a whole number, {span}')
    return int(number)


def flag(name: str, value: Any) -> bool:
    truth = _FLAGS.get(value.strip().lower()) if isinstance(value, str) else value
    if truth not in (True, False):
        raise ValueError(f'{name}={value!r} is not a flag; write True or False')
    return bool(truth)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if isinstance(value, str) and value.strip().lower() in options:
        return value.strip().lower()
    raise ValueError(f'{name}={value!r} is unknown; use one of {", ".join(map(repr, options))}')


def text(name: str, value: Any, example: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f'{name}={value!r} is not a string; try {example!r}')
    return value


def is_url(path: str) -> bool:
    return _URL.match(str(path)) is not None


def local_folder(name: str, value: Any) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ValueError(f"{name}={value!r} is not a path; give a folder, such as 'checkpoints'")
    if is_url(os.fspath(value)):
        raise ValueError(f'{name}={value!r} is remote, where files cannot be replaced '
                         'atomically; give a local or mounted folder')
    path = Path(os.path.abspath(os.path.expanduser(value)))
    if path.is_file():
        raise ValueError(f'{name}={value!r} is a file; give a folder')
    return path
