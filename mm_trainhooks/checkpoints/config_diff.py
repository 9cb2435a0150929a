"""Says how two dumped configs differ. They are parsed, never run."""
from __future__ import annotations

import ast
from typing import Any

_ABSENT = '(not set)'


def _flatten(node: Any, key: str, into: dict[str, str]) -> None:
    children: list[tuple[str, Any]] = []
    if isinstance(node, ast.Call) and getattr(node.func, 'id', '') == 'dict':
        children = [(f'{key}.{word.arg}', word.value) for word in node.keywords]
        children += [(key, argument) for argument in node.args]
    elif isinstance(node, ast.Dict):
        children = [(f'{key}.{_show(name).strip(chr(39))}', value)
                    for name, value in zip(node.keys, node.values)]
    elif isinstance(node, (ast.List, ast.Tuple)) and any(
            isinstance(item, (ast.Call, ast.Dict)) for item in ast.walk(node)):
        children = [(f'{key}[{index}]', item) for index, item in enumerate(node.elts)]
    for name, child in children:
        _flatten(child, name, into)
    if not children:
        into[key] = _show(node)


def _show(node: Any) -> str:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        names = [getattr(part, 'id', None) or getattr(part, 'attr', None)
                 or getattr(part, 'value', None) for part in ast.walk(node)]
        return ' '.join(str(name) for name in names if isinstance(name, (str, int, float)))
    return repr(list(value) if isinstance(value, tuple) else value)


def flatten(text: str) -> dict[str, str]:
    """Empty if the text is no Python, as when a config held a live object."""
    flat: dict[str, str] = {}
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return flat
    for statement in statements:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            _flatten(statement.value, statement.targets[0].id, flat)
    return flat


def changes(old_text: str, new_text: str) -> dict[str, tuple[str, str]]:
    if old_text == new_text:
        return {}
    old, new = flatten(old_text), flatten(new_text)
    if not (old and new):
        return {}
    return {key: (old.get(key, _ABSENT), new.get(key, _ABSENT))
            for key in sorted({*old, *new}) if old.get(key) != new.get(key)}
