"""Sits inside a user's DataLoader: chooses its indices, and knows which ones a batch holds."""
from __future__ import annotations

import contextlib
import weakref
from collections import deque
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ..base import forking, torch_internals
from ..base.patching import Patches
from .seeding import SeededBatch
from .workers import shielded_start

_END = object()


# Given a batch's number in its pass, its indices, and what would be sent for them: what to send.
Route = Callable[[int, List[Any], Any], Any]


class Fetched(NamedTuple):
    batch: Any
    indices: Any  # None where unknown


class _Draws:
    """The batches of indices of one pass, as torch's iterator takes them."""

    def __init__(self, loader: DataLoader, source: Iterable[Any],
                 key: Callable[[int], str] | None, route: Route | None = None) -> None:
        self._route = route
        self._source = source
        self._iterator: Iterator[Any] | None = None
        self._key = key
        self._batched = loader.batch_sampler is not None
        self._bulk = hasattr(type(loader.dataset), '__getitems__')
        self._in_trainer = not loader.num_workers
        self._ahead: deque[Any] = deque()
        self._taken = 0
        self.in_flight: deque[Any] = deque()

    def start(self) -> _Draws:
        """torch asks twice before it draws; some samplers count that, so it is passed on."""
        self._iterator = iter(self._source)
        return self

    def _draw(self) -> Any:
        assert self._iterator is not None
        indices = next(self._iterator, _END)
        if indices is _END:
            self._iterator = iter(())
        # A copy: some batch samplers refill the list that they have just yielded.
        return indices.copy() if self._batched and type(indices) is list else indices

    def draw_ahead(self) -> None:
        if self._iterator is not None:
            self._ahead.append(self._draw())

    def __iter__(self) -> _Draws:
        return self

    def __next__(self) -> Any:
        indices = self._ahead.popleft() if self._ahead else self._draw()
        if indices is _END:
            raise StopIteration
        listed = list(indices) if self._batched else [indices]
        self.in_flight.append(listed)
        if self._key is not None and self._batched:
            indices = SeededBatch(indices, self._key(self._taken), self._bulk)
            if self._in_trainer:
                indices.ready()
        if self._route is not None:
            indices = self._route(self._taken, listed, indices)
        self._taken += 1
        return indices


class _IndexStream:
    """Stands in for the batch sampler. Persistent workers keep this one object for all passes."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.draws = _Draws(loader, (), None)

    def __len__(self) -> int:
        return len(torch_internals.index_sampler(self.loader))

    def __iter__(self) -> Iterator[Any]:
        return self.draws.start()


class Pass:
    """One pass over a loader. Not a generator, which would stay finished after an error."""

    def __init__(self, iterator: Iterator[Any], draws: _Draws, indexed: bool) -> None:
        self._iterator = iterator
        self._draws = draws
        self._indexed = indexed
        self._failed = False
        self.finished = False

    @property
    def indices_awaited(self) -> Any:
        with contextlib.suppress(IndexError):  # another thread may be fetching
            return self._draws.in_flight[0] if self._indexed else None

    def draw_ahead(self) -> None:
        """Draw now what one later fetch would draw from the sampler, perhaps in another thread."""
        if self._indexed:
            self._draws.draw_ahead()

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Fetched:
        return self.fetch()

    def fetch(self, convert: Callable[[Any], Any] | None = None) -> Fetched:
        in_flight = self._draws.in_flight
        if self._failed and in_flight:
            in_flight.popleft()  # torch goes on with the batch after it
        self._failed = True
        try:
            batch = next(self._iterator)
        except StopIteration:
            self.finished = True
            raise
        if convert is not None:
            batch = convert(batch)
        self._failed = False
        indices = in_flight.popleft() if in_flight else None
        return Fetched(batch, indices if self._indexed else None)


class Feed:
    """While attached, `iter(loader)` calls `iterate`, which gets its batches from `open`."""

    def __init__(self, loader: DataLoader, iterate: Callable[[], Iterator[Any]]) -> None:
        self.loader = loader
        self._class = type(loader)
        self._stream = _IndexStream(loader)
        # torch's iterators outlive their passes, so that their workers are ours to stop.
        self._passes: list[tuple[weakref.ref[Pass], Iterator[Any]]] = []
        self._shielded = False
        self.route: Route | None = None  # for a pass that is opened while it is set
        torch_internals.redirect_loader(loader, iterate, self._stream)

    def _under_way(self) -> list[Pass]:
        passes = (reference() for reference, _ in self._passes)
        return [each for each in passes if each is not None and not each.finished]

    @property
    def indices_awaited(self) -> Any:
        """The indices of the batch that comes next, or that has just failed to load."""
        passes = self._under_way()
        return passes[-1].indices_awaited if passes else None

    def open(self, index_batches: Any = None, key: Callable[[int], str] | None = None,
             shield: bool = False) -> Pass:
        """One pass over `index_batches`, by default the loader's own. `key(n)` seeds the nth."""
        loader = self.loader
        own = torch_internals.index_sampler(loader)
        self._stream.draws = _Draws(loader, own if index_batches is None else index_batches, key,
                                    self.route)
        shield = shield and loader.num_workers > 0
        if shield and not self._shielded:
            torch_internals.drop_persistent_workers(loader)
            self._shielded = True
        with contextlib.ExitStack() as stack:
            if loader.persistent_workers and self._under_way():
                # A hook's own pass would reset the workers that training is still reading from.
                patches = Patches()
                patches.set(loader, 'persistent_workers', False)
                stack.callback(patches.undo)
            if shield:
                stack.enter_context(shielded_start(loader))
            forking.before_workers(loader)
            iterator = self._class.__iter__(loader)
        if shield:
            torch_internals.kill_instead_of_terminate(iterator)
        return self.adopt(iterator)

    def adopt(self, iterator: Iterator[Any]) -> Pass:
        """Carry on with an iterator of this loader; its indices are known only if we opened it."""
        opened = Pass(iterator, self._stream.draws,
                      not isinstance(self.loader.dataset, IterableDataset))
        self._passes = [entry for entry in self._passes if entry[0]() is not None]
        self._passes.append((weakref.ref(opened), iterator))
        return opened

    def stop_workers(self) -> None:
        while self._passes:
            torch_internals.stop_workers(self._passes.pop()[1])
        torch_internals.drop_persistent_workers(self.loader)

    def detach(self) -> None:
        self.stop_workers()
        self.loader.__class__ = self._class
