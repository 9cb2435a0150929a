"""Declared state may point to objects of the launch. A file has a mark in their place."""
from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable

from ..base import known_classes as known
from ..base.patching import class_names
from ..run.protocol import Run

MARK = 'mm_trainhooks.live'


def belongs_to_the_launch(run: Run, value: Any) -> bool:
    return bool(class_names(value) & known.OF_THE_LAUNCH) or any(value is each for each in (
        run.model, run.wrapped_model, run.loader, run.loader.dataset, *run.hooks, *run.optimizers,
        *run.machinery.values()))


def filled(saved: Any, state_dict: Callable[[], Any]) -> Any:
    """A copy of containers, with what `state_dict()` now has in the place of each mark, or None."""
    def fill(value: Any, keys: tuple[Any, ...]) -> Any:
        if type(value) is str and value == MARK:
            with contextlib.suppress(AttributeError, LookupError, TypeError):  # not set up yet
                live = state_dict()
                for key in keys:
                    live = live[key]
                return live
            return None
        if type(value) in (list, tuple):
            return type(value)(fill(item, (*keys, index)) for index, item in enumerate(value))
        if isinstance(value, dict):
            value = copy.copy(value)
            for key, item in value.items():
                value[key] = fill(item, (*keys, key))
        return value

    return fill(saved, ())
