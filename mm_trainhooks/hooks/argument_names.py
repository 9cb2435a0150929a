"""Explains an argument that a hook does not have, which Python's own error would only name."""
from __future__ import annotations

import difflib
import inspect
from typing import Any, Mapping

from ..base import hook_table
from . import PUBLIC


def _arguments_of(name: str) -> list[str]:
    return list(inspect.signature(PUBLIC[name]).parameters)


def refuse_unknown(kind: type, given: Mapping[str, Any]) -> None:
    name = kind.__name__
    if PUBLIC.get(name) is not kind:
        return
    known = _arguments_of(name)
    for key in given:
        if key not in known:
            raise TypeError(f'{name} has no argument {key!r}. {_advice(name, known, key, given)}')


def _advice(name: str, known: list[str], key: str, given: Mapping[str, Any]) -> str:
    members = hook_table.recommended() if name == hook_table.GROUP else []
    owners = [member for member in members if key in _arguments_of(member)]
    if owners:
        return (f'It belongs to {" or ".join(owners)}. List that hook as well, with '
                f'{key}={given[key]!r}.')
    nearest = difflib.get_close_matches(key.lower(), known, 1)
    guess = f'Did you mean {nearest[0]!r}? ' if nearest else ''
    return f'{guess}It takes {", ".join(known) or "no arguments"}.'
