"""Watches a method of a model or an optimizer, which others copy, pickle, compile and wrap."""
from __future__ import annotations

import functools
import types
from typing import Any, Callable, NamedTuple, TypeVar

import torch

from ..base.patching import Patches
from ..base.torch_internals import compiler_callback

F = TypeVar('F', bound=Callable[..., Any])


class Instead(NamedTuple):
    result: Any


SKIP = Instead(None)


def uncompiled(function: F, recursive: bool = True) -> F:
    """Keeps bookkeeping out of torch.compile, which would specialise on every counter in it."""
    disable = getattr(getattr(torch, 'compiler', None), 'disable', None)  # from torch 2.1
    return function if disable is None else disable(function, recursive=recursive)


def tap(patches: Patches, target: Any, name: str, before: Callable[..., Any],
        after: Callable[[Any], None] | None = None) -> None:
    """Call `before` with the arguments of `target.name`, and `after` with its result.

    `before` returns False if this call is of no interest, and `SKIP` or another `Instead` to
    drop the call.

    The patch is a true bound method: pickle stores those by name, deepcopy binds them to the
    copy, and LR schedulers take them apart.
    """
    original = getattr(target, name, None)
    if not callable(original):
        return
    unbound = original.__func__ if getattr(original, '__self__', None) is target else None
    plain, guarded = (before, after), (uncompiled(before), after and uncompiled(after))

    # Not `self`, by which a CallTracer would take this for a method of the model.
    def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if owner is not target:
            return unbound(owner, *args, **kwargs) if unbound else original(*args, **kwargs)
        before, after = plain if compiler_callback() is None else guarded  # the guard is slow
        interest = before(*args, **kwargs)
        result = interest.result if isinstance(interest, Instead) else original(*args, **kwargs)
        if after is not None and interest is not False:
            after(result)
        return result

    patch = functools.update_wrapper(uncompiled(method, recursive=False), unbound or original)
    patch.__name__ = name  # type: ignore[attr-defined]
    patches.set(target, name, types.MethodType(patch, target))
