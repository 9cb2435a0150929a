"""The value of `--hooks`, read without importing a hook."""
from __future__ import annotations

import argparse
import ast
from typing import Any, Sequence

from ..base import hook_table
from ..base.arguments import UsageError

_WORDS = {'true': True, 'false': False, 'none': None, 'null': None}


class _Gather(argparse.Action):
    """A second --hooks adds to the first. One with no hook clears the list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = namespace.hooks if values and namespace.hooks is not self.default else []
        renewed = {text.partition('(')[0].strip().lower() for text in values}
        namespace.hooks = [text for text in earlier
                           if text.partition('(')[0].strip().lower() not in renewed] + values


def _value(key: str | None, node: ast.expr) -> Any:
    if isinstance(node, ast.Name):  # `false`, or a word whose quotes the shell has taken
        return _WORDS.get(node.id.lower(), node.id)
    if isinstance(node, ast.List):
        return [_value(key, item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{key} must be a plain value, such as 3, 'text' or False") from None


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--hooks', nargs='*', default=['AutoResumeHook'], metavar='HOOK',
                        action=_Gather,
                        help='hooks to add, as RecommendedHooks or "AutoResumeHook(keep=3)"; '
                             'AutoResumeHook by default')


def parse(text: str) -> list[tuple[str, dict[str, Any]]]:
    """`Name`, `Name(key=literal)`, or several with commas between. Nothing is evaluated."""
    parsed = []
    try:
        for node in ast.parse(f'[{text.strip()}]', mode='eval').body.elts:  # type: ignore[attr-defined]
            called = node.func if isinstance(node, ast.Call) else node
            name = hook_table.find(getattr(called, 'id', None) or called.attr)  # type: ignore[union-attr]
            if name is None or getattr(node, 'args', None):
                raise ValueError(f'the hooks are {", ".join(hook_table.HOOKS)}, and take keyword '
                                 'arguments')
            parsed.append((name, {word.arg: _value(word.arg, word.value)
                                  for word in getattr(node, 'keywords', ())}))
        hook_table.implied(parsed)  # checks `exclude`
    except (SyntaxError, AttributeError):
        raise UsageError(f'--hooks {text!r} is not a hook; try AutoResumeHook or '
                         '"AutoResumeHook(save_every=\'30m\')"') from None
    except (TypeError, ValueError) as error:
        raise UsageError(f'--hooks {text!r}: {error}') from None
    return parsed


def as_text(hooks: Sequence[tuple[str, dict[str, Any]]]) -> str:
    return ', '.join(
        name + (f'({", ".join(f"{key}={value!r}" for key, value in given.items())})' * bool(given))
        for name, given in hooks)
