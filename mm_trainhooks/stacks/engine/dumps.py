"""Undoes what dumping does to a pure-Python config: each class becomes its dotted name.

Registries build such names, but not all code asks one: `type='mmcv.ops.RoIAlign'` fails.
"""
from __future__ import annotations

import importlib
from typing import Any, Callable

from mmengine.config.lazy import LazyObject


def _mapped(value: Any, change: Callable[[Any, str], Any], key: Any = None) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(item, change, name) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_mapped(item, change) for item in value)
    return change(key, value) if isinstance(value, str) else value


def _names_a_class(text: Any) -> bool:
    module, _, name = text.rpartition('.') if isinstance(text, str) else ('', '', '')
    if not all(part.isidentifier() for part in (*module.split('.'), name)):
        return False
    try:
        return callable(getattr(importlib.import_module(module), name, None))
    except ImportError:
        return False


def with_classes(cfg: dict[str, Any]) -> dict[str, Any]:
    """Any config but such a dump comes back as it is."""
    if not _names_a_class((cfg.get('model') or {}).get('type')):
        return cfg
    packages = {'torch'}  # so that a file's name, such as 'train.json', imports nothing

    def note(key: Any, text: str) -> None:
        if key == 'type':
            packages.add(text.partition('.')[0])

    def revive(key: Any, text: str) -> Any:
        if key is not None and text.partition('.')[0] in packages and _names_a_class(text):
            return LazyObject(*text.rsplit('.', 1))
        return text

    _mapped(cfg, note)
    return _mapped(cfg, revive)
