"""Says how two dumped configs differ. They are parsed, never run."""
from __future__ import annotations

import ast
import hashlib
import re
from typing import Any, Dict, Tuple

from ..base.hook_table import HOOKS

Changes = Dict[str, Tuple[str, str]]  # for each key, its old and its new value

_ABSENT = '(not set)'
# These differ from launch to launch, and say nothing about the experiment.
_OF_THE_LAUNCH = ('resume', 'load_from', 'resume_from', 'auto_resume', 'launcher', 'work_dir',
                  'seed', 'gpu_ids')
_ALWAYS_TRAINS = re.compile(r'model|train_|data\.|optim|param_scheduler|\w+_config|custom_hooks')
_WITHOUT_EFFECT = re.compile(
    r'^(log|vis|val_|test_|eval|env_cfg|dist_params|custom_imports|checkpoint_config|custom_hooks$)'
    r'|^data\.(val|test)|^default_hooks\.(checkpoint|logger|timer|vis)|\.val_(interval|begin)$'
    r'|workers|pin_memory|prefetch_factor|multiprocessing_context'
    # This package's hooks, apart from those that change what is trained.
    r'|^custom_hooks\[(mm_trainhooks\.)?(?!AutoResumeHook\]\.exact)('
    + '|'.join(name for name, row in HOOKS.items() if not row.affects_weights) + ')')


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
        labels: list[Any] = list(range(len(node.elts)))
        if key == 'custom_hooks':  # by type, so that one more hook does not shift the others
            types = [flat.get('.type', '?').strip(chr(39)) for flat in map(_flat, node.elts)]
            labels = [name + f' {types[:index].count(name) + 1}' * (name in types[:index])
                      for index, name in enumerate(types)]
        children = [(f'{key}[{label}]', item) for label, item in zip(labels, node.elts)]
    for name, child in children:
        _flatten(child, name, into)
    if not children:
        into[key] = _show(node)


def _flat(node: Any) -> dict[str, str]:
    flat: dict[str, str] = {}
    _flatten(node, '', flat)
    return flat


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


def _training_part(text: str) -> dict[str, str]:
    """All that can change the weights. A path counts by its last name, since data gets moved."""
    return {key: re.sub(r"'/[^']*/(?=[^/'])", "'", value) for key, value in flatten(text).items()
            if key not in _OF_THE_LAUNCH and not _WITHOUT_EFFECT.search(key)
            # Text in a variable of the config's own is a name or a time more often than a setting.
            and (_ALWAYS_TRAINS.match(key) or not value.startswith(("'", '"')))}


def _differences(old: dict[str, str], new: dict[str, str]) -> Changes:
    return {key: (old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in sorted({*old, *new})
            if old and new and old.get(key) != new.get(key) and key not in _OF_THE_LAUNCH}


def changes(old_text: str, new_text: str) -> Changes:
    return {} if old_text == new_text else _differences(flatten(old_text), flatten(new_text))


def edits(old_text: str, new_text: str) -> Changes:
    """The changes that bear on the weights."""
    return {} if old_text == new_text else _differences(_training_part(old_text),
                                                        _training_part(new_text))


def digest(text: str) -> str:
    """Equal for two configs between which there are no `edits`."""
    return hashlib.blake2b(ascii(sorted(_training_part(text).items())).encode(),
                           digest_size=8).hexdigest()
