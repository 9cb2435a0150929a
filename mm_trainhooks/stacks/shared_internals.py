"""Every use of a private attribute that both stacks have alike, with its reason."""
from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator

from ..base.patching import Patches
from ..run.state import Checkpoint


class _Served:
    __name__ = 'load_from_local'  # the stacks log a part of it

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def __call__(self, *args: Any, **kwargs: Any) -> Checkpoint:
        return self._checkpoint


def is_served(loader_class: Any, path: str) -> bool:
    return isinstance(loader_class._get_checkpoint_loader(path), _Served)


@contextlib.contextmanager
def serving(loader_class: Any, path: str, checkpoint: Checkpoint) -> Iterator[None]:
    """In here, the stack's `CheckpointLoader` returns `checkpoint` for `path`.

    That way the runner's own loading code runs, and never sees the file. A public scheme would
    not do: it cannot be removed, and is a prefix in mmcv 1.4.0 but a pattern in later versions.
    """
    stock = vars(loader_class)['_get_checkpoint_loader']
    find = loader_class._get_checkpoint_loader
    loader_class._get_checkpoint_loader = staticmethod(
        lambda asked: _Served(checkpoint) if asked == path else find(asked))
    try:
        yield
    finally:
        loader_class._get_checkpoint_loader = stock


def wrap_local_loader(loader_class: Any, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Routes `load_from_local` through `wrapper(original, ...)`. Returns what undoes that."""
    stock = vars(loader_class)['_get_checkpoint_loader']
    find = loader_class._get_checkpoint_loader

    def find_wrapped(path: str) -> Any:
        loader = find(path)
        if not inspect.isfunction(loader) or loader.__name__ != 'load_from_local':
            return loader
        return functools.update_wrapper(functools.partial(wrapper, loader), loader)

    loader_class._get_checkpoint_loader = staticmethod(find_wrapped)
    return lambda: setattr(loader_class, '_get_checkpoint_loader', stock)


def wrap_registration(registry: Any, wrapper: Callable[..., None]) -> None:
    """This is the one method that the decorator and the direct call both go through."""
    Patches().wrap(registry, '_register_module', wrapper)
