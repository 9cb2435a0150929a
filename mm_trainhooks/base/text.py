"""Words for messages."""
from __future__ import annotations

from typing import Iterable


def name_some(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    rest = f' and {len(names) - most} more' if len(names) > most else ''
    return ', '.join(names[:most]) + rest
