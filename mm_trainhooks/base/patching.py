"""Tools for attaching to objects that others built. Classes are never changed."""
from __future__ import annotations

import functools
import inspect
import sys
from collections import Counter
from types import FrameType, MethodType
from typing import Any, Callable, Iterable, Iterator

_ABSENT = object()
_patched: dict[int, dict[str, Any]] = {}  # by the id of the target: the id of each value


def patched_names(target: Any) -> list[str]:
    """The names of its attributes that hold a patch of ours."""
    return [name for name, values in _patched.get(id(target), {}).items()
            if id(getattr(target, '__dict__', {}).get(name)) in values]


class Patches:
    """Attributes set on instances, which `undo` takes off again."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        self._made.append((target, name, vars(target).get(name, _ABSENT), value))
        _patched.setdefault(id(target), {}).setdefault(name, set()).add(id(value))
        vars(target)[name] = value

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route `target.name(...)` through `wrapper(original, ...)`."""
        original = getattr(target, name)
        self.set(target, name,
                 functools.update_wrapper(functools.partial(wrapper, original), original))

    def wrap_method(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """As `wrap`, for a target that its user may copy or pickle.

        The patch is a true bound method: pickle stores that by name, and a copy gets the original.
        """
        original = getattr(target, name)

        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if owner is not target:
                return getattr(type(owner), name)(owner, *args, **kwargs)
            return wrapper(original, *args, **kwargs)

        method.__name__ = name
        self.set(target, name, MethodType(method, target))

    def undo(self) -> None:
        while self._made:
            target, name, previous, value = self._made.pop()
            if vars(target).get(name) is not value:
                continue  # someone else's patch lies on top
            _patched[id(target)][name].discard(id(value))
            if previous is _ABSENT:
                del vars(target)[name]
            else:
                vars(target)[name] = previous


def callers() -> Iterator[FrameType]:
    """The frames that led to the calling function, nearest first."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def class_names(instance: Any) -> set[str]:
    """Recognises a class of a package that may not be installed, and its subclasses."""
    return {base.__name__ for base in type(instance).__mro__}


def numbered(prefix: str, hooks: Iterable[Any]) -> dict[str, Any]:
    """Under names that last: hooks are counted within their class, so others may come and go."""
    counts: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        named[f'{prefix}.{name}.{counts[name]}'] = hook
        counts[name] += 1
    return named


def has_state(owner: Any) -> bool:
    """Whether it has `state_dict` and its inverse.

    This calls no `__getattr__`, which may raise, or answer to any name.
    """
    return all(inspect.getattr_static(owner, name, None) is not None
               for name in ('state_dict', 'load_state_dict'))
