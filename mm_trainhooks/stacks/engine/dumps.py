"""Undoes what dumping does to a pure-Python config: each class becomes its dotted name.

Registries build such names, but not all code asks one: `type='mmcv.ops.RoIAlign'` fails.
"""
from __future__ import annotations

import importlib
from typing import Any

from mmengine.config.lazy import LazyObject


def _names_a_class(text: Any) -> bool:
    module, _, name = text.rpartition('.') if isinstance(text, str) else ('', '', '')
    if not all(part.isidentifier() for part in (*module.split('.'), name)):
        return False
    try:
        return callable(getattr(importlib.import_module(module), name, None))
    except ImportError:
        return False


def _revived(value: Any, key: Any = None) -> Any:
    if isinstance(value, dict):
        return {name: _revived(item, name) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_revived, value))
    # Under any other key, a dotted name may have been a string all along.
    return LazyObject(*value.rsplit('.', 1)) if key == 'type' and _names_a_class(value) else value


def with_classes(cfg: dict[str, Any]) -> dict[str, Any]:
    """Any config but such a dump comes back as it is."""
    return _revived(cfg) if _names_a_class((cfg.get('model') or {}).get('type')) else cfg
