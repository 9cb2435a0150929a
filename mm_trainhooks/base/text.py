"""Words for messages."""
from __future__ import annotations

from typing import Iterable


def name_some(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    rest = f' and {len(names) - most} more' if len(names) > most else ''
    return ', '.join(names[:most]) + rest


def describe_error(error: BaseException) -> str:
    """An error without a text, as from MMCV's `custom_imports`, is explained by the one before."""
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    errors = [error] if str(error) or earlier is None else [error, earlier]
    return ', after '.join(': '.join(filter(None, [type(each).__name__, str(each)]))
                           for each in errors)


def printable(text: str) -> str:
    """Replaces control characters other than line breaks, which could steer a terminal."""
    return ''.join(letter if letter.isprintable() or letter == '\n' else '?' for letter in text)
