"""MMCV 1.x's implementations of the interfaces that hooks ask for with `run.shared`."""
from __future__ import annotations

from typing import Any, Callable

IMPLEMENTATIONS: dict[type, Callable[[Any], Any]] = {
}
