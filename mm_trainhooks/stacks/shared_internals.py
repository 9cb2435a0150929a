"""Every use of a private attribute that both stacks have alike, with its reason."""
from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterator

from ..base.patching import Patches
from ..run.state import Checkpoint


def is_served(loader_class: Any, path: str) -> bool:
    return f'{re.escape(path)}$' in loader_class._schemes


@contextlib.contextmanager
def serving(loader_class: Any, path: str, checkpoint: Checkpoint) -> Iterator[None]:
    """In here, the stack's `CheckpointLoader` returns `checkpoint` for `path`.

    That way the runner's own loading code runs, and never sees the file. A scheme can be added
    in public, but not removed.
    """
    def load_from_local(*args: Any, **kwargs: Any) -> Checkpoint:
        return checkpoint

    schemes = loader_class._schemes
    loader_class._schemes = type(schemes)({f'{re.escape(path)}$': load_from_local, **schemes})
    try:
        yield
    finally:
        loader_class._schemes = schemes


def wrap_registration(registry: Any, wrapper: Callable[..., None]) -> None:
    """This is the one method that the decorator and the direct call both go through."""
    Patches().wrap(registry, '_register_module', wrapper)
