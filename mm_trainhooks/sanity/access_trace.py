"""Records how the code of one step reads and writes some attributes of modules."""
from __future__ import annotations

from typing import Any, Collection

import torch


class AccessTrace:
    """The classes of the modules have other methods for attribute access until `close`.

    A subclass would be less intrusive, but the step could see it: `type(module)` would change,
    `super(self.__class__, self)` would recurse, and a copy could not be pickled.
    """

    def __init__(self, attributes: Collection[tuple[torch.nn.Module, str]]) -> None:
        self._accesses = {(id(module), name): '' for module, name in attributes}
        self._replaced: list[tuple[type, str, Any]] = []
        for kind in {type(module) for module, _ in attributes}:
            self._replace(kind, '__getattribute__', 'r')
            self._replace(kind, '__setattr__', 'w')

    def of(self, module: torch.nn.Module, name: str) -> str:
        """Returns an 'r' for each read and a 'w' for each write, in their order."""
        return self._accesses[id(module), name]

    def _replace(self, kind: Any, method: str, access: str) -> None:
        own, accesses = vars(kind).get(method), self._accesses

        def noting(module: Any, name: str, *value: Any) -> Any:
            key = id(module), name
            if type(module) is kind and key in accesses and len(accesses[key]) < 100:
                accesses[key] += access
            if own is not None:
                return own(module, name, *value)
            return getattr(super(kind, module), method)(name, *value)

        setattr(kind, method, noting)
        self._replaced.append((kind, method, own))

    def close(self) -> None:
        while self._replaced:
            kind, method, own = self._replaced.pop()
            if own is None:
                delattr(kind, method)
            else:
                setattr(kind, method, own)
