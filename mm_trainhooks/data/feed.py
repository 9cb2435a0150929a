"""Sits inside a user's DataLoader: chooses its indices, and knows which ones a batch holds."""
from __future__ import annotations

import contextlib
from collections import deque
from typing import Any, Callable, Iterator, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from .. import torch_internals
from .seeding import SeededBatch
from .workers import shielded_start


class Fetched(NamedTuple):
    batch: Any
    indices: Any  # None where unknown


class _IndexStream:
    """Stands in for the batch sampler. Persistent workers keep this one object for all passes."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.source: Any = ()
        self.key: Callable[[int], str] | None = None
        self.in_flight: deque[Any] = deque()

    def __len__(self) -> int:
        return len(torch_internals.index_sampler(self.loader))

    def __iter__(self) -> Iterator[Any]:
        return self._draw(iter(self.source), self.key, self.in_flight)

    def _draw(self, source: Iterator[Any], key: Callable[[int], str] | None,
              in_flight: deque[Any]) -> Iterator[Any]:
        batched = self.loader.batch_sampler is not None
        bulk = hasattr(type(self.loader.dataset), '__getitems__')
        for number, indices in enumerate(source):
            # A copy: some batch samplers refill the list that they have just yielded.
            in_flight.append(list(indices) if batched else [indices])
            if key is not None and batched:
                indices = SeededBatch(indices, key(number), bulk)
                if not self.loader.num_workers:
                    indices.ready()
            yield indices


class Feed:
    """While attached, `iter(loader)` calls `iterate`, which gets its batches from `open`."""

    def __init__(self, loader: DataLoader, iterate: Callable[[], Iterator[Any]]) -> None:
        self.loader = loader
        self._class = type(loader)
        self._stream = _IndexStream(loader)
        self._iterator: Any = None
        self._shielded = False
        torch_internals.redirect_loader(loader, iterate, self._stream)

    @property
    def indices_awaited(self) -> Any:
        """Those of the batch that comes next, or that has just failed to load."""
        return self._stream.in_flight[0] if self._stream.in_flight else None

    def open(self, index_batches: Any = None, key: Callable[[int], str] | None = None,
             shield: bool = False) -> Iterator[Fetched]:
        """One pass over `index_batches`, by default the loader's own. `key(n)` seeds the nth."""
        loader, stream = self.loader, self._stream
        own = torch_internals.index_sampler(loader)
        stream.source = own if index_batches is None else index_batches
        stream.key = key
        stream.in_flight = deque()
        shield = shield and loader.num_workers > 0
        if shield and not self._shielded:
            torch_internals.drop_persistent_workers(loader)
            self._shielded = True
        with shielded_start(loader) if shield else contextlib.nullcontext():
            iterator = self._class.__iter__(loader)
        if shield:
            torch_internals.kill_instead_of_terminate(iterator)
        return self.adopt(iterator)

    def adopt(self, iterator: Iterator[Any]) -> Iterator[Fetched]:
        """Carry on with an iterator of this loader; its indices are known only if we opened it."""
        self._iterator = iterator
        in_flight = self._stream.in_flight
        indexed = not isinstance(self.loader.dataset, IterableDataset)

        def label(batch: Any) -> Fetched:
            indices = in_flight.popleft() if in_flight else None
            return Fetched(batch, indices if indexed else None)

        # Not a generator: one that has raised stays finished, but a loader goes on.
        return map(label, iterator)

    def stop_workers(self) -> None:
        torch_internals.stop_workers(self._iterator)
        torch_internals.drop_persistent_workers(self.loader)
        self._iterator = None

    def detach(self) -> None:
        self.stop_workers()
        self.loader.__class__ = self._class
