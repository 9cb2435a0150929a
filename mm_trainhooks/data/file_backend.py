"""Puts a cache behind the stack's file back end, in the trainer and in every worker."""
from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable

from torch.utils.data import DataLoader

from ..base import torch_internals
from ..base.patching import Patches
from .cache import FileCache


class FileBackend(ABC):
    """It is pickled for spawned workers, so it must not keep the run that it is built from."""

    @abstractmethod
    def readers(self) -> list[Any]:
        """This process's objects whose `get(path)` reads a local file; the default one first."""

    def read(self, path: str) -> bytes:
        """Reads from storage, past any cache."""
        reader = self.readers()[0]
        return type(reader).get(reader, path)


class _CachedGet:
    def __init__(self, reader: Any, cache: FileCache) -> None:
        self.reader, self.cache, self.fallback = reader, cache, reader.get

    def __call__(self, filepath: Any, *args: Any, **kwargs: Any) -> bytes:
        content = None if args or kwargs else self.cache.get(filepath)
        return self.fallback(filepath, *args, **kwargs) if content is None else content

    def __reduce__(self) -> tuple[Any, ...]:
        # MMCV 1.x transforms hold their reader, so it is copied and pickled with a dataset.
        return getattr, (self.reader, 'get')


def _is_served(reader: Any, cache: FileCache) -> bool:
    get = reader.get
    while isinstance(get, _CachedGet):
        if get.cache is cache:
            return True
        get = get.fallback
    return False


def serve(cache: FileCache, backend: FileBackend, patches: Patches) -> None:
    """Serves the cache in this process. A second call is harmless."""
    readers = backend.readers()
    for reader in readers:
        # A reader of another kind might make other bytes of the same file.
        if type(reader).get is type(readers[0]).get and not _is_served(reader, cache):
            patches.set(reader, 'get', _CachedGet(reader, cache))


class _WorkerInit:
    def __init__(self, cache: FileCache, backend: FileBackend,
                 user_init: Callable[[int], None] | None) -> None:
        self.cache, self.backend, self.user_init = cache, backend, user_init

    def __call__(self, worker_id: int) -> None:
        if self.user_init is not None:
            self.user_init(worker_id)
        serve(self.cache, self.backend, Patches())


def serve_workers(loader: DataLoader, cache: FileCache, backend: FileBackend,
                  patches: Patches) -> None:
    """Serves it in the workers that `loader` starts from now on. A second call is harmless."""
    init = loader.worker_init_fn
    while init is not None:  # others of this package wrap it too
        if isinstance(init, _WorkerInit) and init.cache is cache:
            return
        init = getattr(init, 'user_init', None)
    torch_internals.drop_persistent_workers(loader)
    patches.set(loader, 'worker_init_fn', _WorkerInit(cache, backend, loader.worker_init_fn))
