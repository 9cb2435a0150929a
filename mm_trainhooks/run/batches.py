"""Where a run's batches come from: its loaders, and the order in which training reads one."""
from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator

from torch.utils.data import DataLoader, IterableDataset

from ..data import stock_samplers
from ..data.cursor import Cursor
from ..data.feed import Feed, Fetched
from ..data.sample_notes import NotedBatch, SampleNotes, WithheldBatch
from ..data.seeding import Seeds, generators_kept


class LoaderIterator:
    """What a loop gets. Not a generator, which an exception passing through would end for good."""

    def __init__(self, fetch: Callable[[], Any], loader: DataLoader) -> None:
        self._fetch = fetch
        self._loader = loader

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        return self._fetch()

    def __len__(self) -> int:
        return len(self._loader)


class Batches:
    """Left as they are, its settings change nothing about how data is loaded."""

    def __init__(self) -> None:
        self.order = LoaderOrder(self)
        self.seeds: Seeds | None = None
        self.shield_workers = False
        self.filters: list[Callable[[Iterator[Fetched]], Iterator[Fetched]]] = []
        # Whether a loader that the loop started before any hook ran has to start again.
        self.fresh_workers = False
        self.restarting = False
        self.feeds: dict[int, Feed] = {}  # by the id of the loader
        self.iteration = 0  # from 1: the one whose batch was last asked for
        self.notes: SampleNotes | None = None
        # Whether no worker may load these indices for this iteration. A filter then has to.
        self.withholds: Callable[[int, list[Any]], bool] = lambda iteration, indices: False
        # Entered while a pass of training is opened, which is when its workers start.
        self.while_opening: Callable[[], ContextManager[Any]] = contextlib.nullcontext

    def attach(self, loader: DataLoader, iterate: Callable[[], Iterator[Any]]) -> None:
        if id(loader) not in self.feeds:
            self.feeds[id(loader)] = Feed(loader, iterate)

    def side_pass(self, loader: DataLoader, purpose: str, *position: int) -> Iterator[Fetched]:
        """One that is not training's."""
        seeds = self.seeds
        return self.feeds[id(loader)].open(
            key=(lambda number: seeds.batch(purpose, *position, number)) if seeds else None,
            shield=self.shield_workers)

    def training_pass(self, open_pass: Callable[[], Iterator[Fetched]]) -> Iterator[Fetched]:
        # Starting a loader draws a number. Starting it over must not draw a second one.
        again, self.restarting = self.restarting, False
        with generators_kept() if again else contextlib.nullcontext(), self.while_opening():
            source = open_pass()
        for batch_filter in self.filters:
            source = batch_filter(source)
        return source

    def open_at(self, cursor: Cursor) -> Iterator[Fetched]:
        """Returns the rest of the cursor's pass, which begins with this iteration's batch."""
        loader = cursor.loader
        feed = self.feeds[id(loader)]
        if self.notes is not None:
            self.notes.forget_samples()
        elif loader.num_workers:
            self.notes = SampleNotes.create()
        if not isinstance(loader.dataset, IterableDataset):
            feed.route = functools.partial(self._route, loader.batch_sampler is not None,
                                           self.iteration)
        try:
            return cursor.open(feed, self.shield_workers)
        finally:
            feed.route = None

    def _route(self, batched: bool, first: int, number: int, indices: list[Any], sent: Any) -> Any:
        if self.withholds(first + number, indices):
            return WithheldBatch()
        if self.notes is not None and batched and isinstance(sent, list):
            return NotedBatch(sent, self.notes, first + number)
        return sent

    def close(self) -> None:
        self.order.end()
        if self.notes is not None:
            self.notes.close()


class LoaderOrder:
    """Training takes batches as its loader gives them, and begins each pass by itself."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._source: Iterator[Fetched] | None = None
        self.ran_out = False  # a pass did, since the last step

    def follow(self, loader: DataLoader) -> None:
        """An epoch begins, in which a hook may have replaced the loader."""

    def move_to(self, loader: DataLoader) -> None:
        """A hook has given an iteration-based loop another loader, or started it over."""
        self.end()

    def begin(self, loader: DataLoader, running: Iterator[Any] | None) -> None:
        """The loop iterates over its loader. `running` is an iterator that it started earlier."""
        feed = self._batches.feeds[id(loader)]
        self._source = self._batches.training_pass(
            feed.open if running is None else lambda: feed.adopt(running))

    def fetch(self) -> Fetched | None:
        """None at the end of a pass."""
        return next(self._source or iter(()), None)

    def end(self, next_epoch: int | None = None) -> None:
        self._source = None

    def key(self, back: int) -> str | None:
        """What seeds the samples of the batch this many before the next, if anything does."""
        return None

    def epoch_of(self, iter_loader: Any) -> int:
        """Returns the epoch of an iteration-based MMCV runner, which counts passes as epochs."""
        return iter_loader.epoch


class CursorOrder(LoaderOrder):
    """Training takes batches from where a cursor stands.

    With `next_pass`, it never runs out: that is told the number of each later pass as it begins.
    """

    def __init__(self, batches: Batches, cursor: Cursor,
                 next_pass: Callable[[int, int], None] | None) -> None:
        super().__init__(batches)
        self._cursor = cursor
        self._next_pass = next_pass

    def follow(self, loader: DataLoader) -> None:
        self._cursor.follow(loader)

    def move_to(self, loader: DataLoader) -> None:
        self.end(self._cursor.pass_number + 1)
        self.follow(loader)
        # The hook has started an iterator. Dropping that closes InfiniteSampler's one generator.
        if stock_samplers.endless(self._cursor.samplers):
            stock_samplers.seek_endless(self._cursor.samplers, 0)

    def begin(self, loader: DataLoader, running: Iterator[Any] | None) -> None:
        """Nothing is opened before a batch is asked for."""

    def fetch(self) -> Fetched | None:
        fetched = self._fetch_from_pass()
        if fetched is None and self._next_pass is not None:
            self.end(self._cursor.pass_number + 1)
            self.ran_out = True
            fetched = self._fetch_from_pass()
            if fetched is None:
                raise ValueError('The training loader yields no batch.')
        if fetched is not None:
            self._cursor.advance(fetched.indices)
        return fetched

    def _fetch_from_pass(self) -> Fetched | None:
        cursor, batches = self._cursor, self._batches
        if self._source is None:
            if self._next_pass is not None and cursor.pass_number:
                stock_samplers.tell_epoch(cursor.loader, cursor.pass_number)
                self._next_pass(cursor.pass_number, cursor.delivered)
            self._source = batches.training_pass(lambda: batches.open_at(cursor))
        return next(self._source, None)

    def end(self, next_epoch: int | None = None) -> None:
        super().end()
        if next_epoch is not None:
            self._cursor.start_pass(next_epoch)

    def key(self, back: int) -> str | None:
        seeds, cursor = self._batches.seeds, self._cursor
        return seeds.batch('sample', cursor.pass_number, cursor.delivered - back) if seeds else None

    def epoch_of(self, iter_loader: Any) -> int:
        return self._cursor.pass_number
