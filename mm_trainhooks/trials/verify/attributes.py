"""What modules, the user's hooks and the runner hold outside the weights, and how a step uses it.

This looks for itself, and takes no word for it from the code that saves such state.
"""
from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from typing import Any, Iterator
from unittest import mock

import torch

from ...base.contents import digest, leaves
from ...base.known_classes import BOOKKEEPERS
from ...base.patching import class_names
from ...data.seeding import generators_kept, reseed
from ...resume.settings import Settings
from ...run.protocol import Run

_MOST_LEAVES = 2000
_EVERY_MODULE_HAS = set(vars(torch.nn.Module())) - {'training'}
_LIBRARIES = ('mmengine.', 'mmcv.', 'mm_trainhooks')


def _owners(run: Run) -> list[tuple[str, Any]]:
    hooks = [(type(hook).__name__, hook) for hook in run.hooks
             if not type(hook).__module__.startswith(_LIBRARIES)
             and not class_names(hook) & BOOKKEEPERS]  # these hold the times and paths of a launch
    return [*run.model.named_modules(), *hooks, ('runner', run.runner)]


@functools.lru_cache(maxsize=None)
def _stock_names(runner_class: type) -> set[str]:
    """All that the methods of the stack's own runner mention."""
    return {name for base in runner_class.__mro__ if base.__module__.startswith(_LIBRARIES)
            for method in map(inspect.unwrap, vars(base).values()) if inspect.isfunction(method)
            for name in method.__code__.co_names}


def _spellings(owner: Any, name: str, value: Any) -> set[str]:
    """The ways in which `forget` can name this attribute."""
    kinds = class_names(owner)
    return {each.lower() for each in (*kinds, *(f'{kind}.{name}' for kind in kinds),
                                      *class_names(value))}


def snapshot(run: Run) -> dict[str, str]:
    """A digest of each attribute, apart from those that the user said to forget."""
    forgotten = {name.lower() for name in run.shared(Settings).forget}
    saved = run.model.state_dict().keys()
    found: dict[str, Any] = {name: buffer for name, buffer in run.model.named_buffers()
                             if name not in saved}
    for prefix, owner in _owners(run):
        stock = _stock_names(owner.__class__) if owner is run.runner else _EVERY_MODULE_HAS
        for name, value in vars(owner).items():
            if name in stock or name.startswith('_mm_trainhooks') or (
                    forgotten and forgotten & _spellings(owner, name, value)):
                continue
            if isinstance(value, torch.nn.Module):  # such as a second model
                value = value.state_dict()
            if not callable(value):
                found[f'{prefix}.{name}'.lstrip('.')] = value
    with generators_kept():
        reseed('')  # mmdet's samplers hold numpy's global generator, which is no state of theirs
        return {name: digest(dict(itertools.islice(leaves(value), _MOST_LEAVES)))
                for name, value in found.items()}


@contextlib.contextmanager
def scratch_of(run: Run) -> Iterator[list[str]]:
    """Fills a list with the attributes that are set before they are read: losing them is fine."""
    prefixes = {id(owner): prefix for prefix, owner in _owners(run)}
    scratch: list[str] = []
    seen: set[tuple[int, str]] = set()

    def watched(original: Any, writes: bool) -> Any:
        def access(owner: Any, name: str, *value: Any) -> Any:
            if id(owner) in prefixes and (id(owner), name) not in seen:
                seen.add((id(owner), name))
                if writes:
                    scratch.append(f'{prefixes[id(owner)]}.{name}'.lstrip('.'))
            return original(owner, name, *value)

        return access

    patches = [mock.patch.object(kind, method, watched(getattr(kind, method), writes))
               for kind in {type(owner) for _, owner in _owners(run)}
               for method, writes in (('__getattribute__', False), ('__setattr__', True))]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield scratch
