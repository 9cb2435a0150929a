"""Puts our classes into a stack's registries without ever taking a name from a project."""
from __future__ import annotations

import functools
import inspect
import time
import weakref
from typing import Any, Callable, Iterator, Mapping, cast

from ..hooks import PUBLIC, argument_names
from ..hooks.recommended import RecommendedHooks
from .shared_internals import wrap_registration

SCOPE = 'mm_trainhooks'
_ARGUMENTS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def adapt(hook: type, base: type, module: str) -> type:
    """The hook as a subclass of the stack's `Hook`, to be found as `module.NAME`."""
    @functools.wraps(hook.__init__)  # type: ignore[misc]
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        argument_names.refuse_unknown(hook, kwargs)
        super(adapted, self).__init__(*args, **kwargs)
        self.built_at = time.time()  # tells the timer where the imports ended
        given = inspect.signature(__init__).bind(self, *args, **kwargs).arguments
        _ARGUMENTS[self] = {**dict(list(given.items())[1:len(args) + 1]), **kwargs}

    adapted: Any = type(hook.__name__, (hook, base),
                        {'__doc__': hook.__doc__, '__module__': module, '__init__': __init__})
    return adapted


def rebuild(hook: Any, adapted: Any, changes: dict[str, Any]) -> None:
    """Builds the hook again, with these arguments too. It must not have been called yet."""
    adapted.__init__(hook, **{**_ARGUMENTS.get(hook, {}), **changes})


def add_recommended(runner: Any, find: Callable[[str], type]) -> None:
    """Registers the hooks that a `RecommendedHooks` stands for, unless the runner has them."""
    for group in [hook for hook in runner.hooks if isinstance(hook, RecommendedHooks)]:
        for name in group.members:
            if not any(isinstance(hook, PUBLIC[name]) for hook in runner.hooks):
                # With this priority they come after the group, so the runner may be in the
                # middle of calling its hooks.
                runner.register_hook(find(f'{SCOPE}.{name}')(), cast(Any, group).priority)


def _family(registry: Any) -> Iterator[Any]:
    yield registry
    for child in registry.children.values():
        yield from _family(child)


def clash(name: str, theirs: Any) -> str:
    return (f"type='{name}' means {theirs.__module__}.{theirs.__name__}; for the one from "
            f"mm_trainhooks, write type='{SCOPE}.{name}'.")


def report_clashes(root: Any, runner: Any, scope: str | None = None) -> None:
    for name, ours in root.children[SCOPE].module_dict.items():
        theirs = root.children.get(scope, root).module_dict.get(name) or root.module_dict.get(name)
        if theirs not in (None, ours):
            runner.logger.info(clash(name, theirs))


def register(root: Any, classes: Mapping[str, type], log: Callable[[str], None]) -> None:
    """`mm_trainhooks.NAME` is always ours; bare `NAME` only while nobody else wants it."""
    for registry in list(_family(root)):
        for name in classes.keys() & registry.module_dict.keys():
            log(clash(name, registry.module_dict[name]))
    scoped = type(root)(root.name, parent=root, scope=SCOPE)
    for name, ours in classes.items():
        scoped.register_module(name=name, module=ours)
        if name not in root.module_dict:
            root.register_module(name=name, module=ours)
    for registry in _family(root):
        if registry is not scoped:
            _give_way(registry, classes, log)


def _give_way(registry: Any, classes: Mapping[str, type], log: Callable[[str], None]) -> None:
    # A second registration of a name raises, and projects register after custom_imports.
    def register_module(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        module = args[0] if args else kwargs.get('module', kwargs.get('module_class'))
        given = args[1] if len(args) > 1 else kwargs.get('module_name')
        names = [given] if isinstance(given, str) else given or [getattr(module, '__name__', '')]
        for name in names:
            if name in classes and module is not classes[name]:
                if registry.module_dict.get(name) is classes[name]:
                    del registry.module_dict[name]
                log(clash(name, module))
        original(*args, **kwargs)

    wrap_registration(registry, register_module)
