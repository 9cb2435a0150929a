"""Takes batches from a loader's workers in a background thread."""
from __future__ import annotations

import queue
import threading
from typing import Any, Iterator

from .device_copy import CudaCopier
from .feed import Fetched, Pass

# Long enough to finish a copy. A thread that waits for a worker is left behind.
_PATIENCE_SECONDS = 0.5


class Prefetcher:
    """The batches of `source`, `depth` of them fetched ahead.

    The thread only receives batches. The sampler is drawn here, in the training thread and between
    steps, because it may use the global generators.
    """

    def __init__(self, source: Iterator[Fetched], depth: int,
                 copier: CudaCopier | None = None) -> None:
        self._source = source
        self._depth = depth
        self._copier = copier
        self._orders: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Fetched | BaseException] = queue.SimpleQueue()
        self._ordered = 0
        self._thread: threading.Thread | None = None
        self._over = False

    def __iter__(self) -> Prefetcher:
        return self

    def __next__(self) -> Fetched:
        if self._over:
            raise StopIteration
        self._order()
        result = self._results.get()
        self._ordered -= 1
        if isinstance(result, BaseException):
            self._thread = None
            self._over = isinstance(result, StopIteration)
            try:
                raise result
            finally:
                del result  # or its traceback and this frame would keep each other alive
        if self._copier is not None:
            result = Fetched(self._copier.finish(result.batch), result.indices)
        self._order()
        return result

    def _order(self) -> None:
        while self._ordered < self._depth:
            if isinstance(self._source, Pass):
                self._source.draw_ahead()
            self._orders.put(None)
            self._ordered += 1
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name='mm_trainhooks-prefetch',
                                            daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        """Ends at the first error, so that the failed batch stays the one that is awaited."""
        try:
            while True:
                self._orders.get()
                if self._over:
                    return
                self._results.put(self._fetch())
        except BaseException as error:
            self._results.put(error)

    def _fetch(self) -> Fetched:
        start: Any = self._copier and self._copier.start
        if isinstance(self._source, Pass):
            return self._source.fetch(start)
        batch, indices = next(self._source)
        return Fetched(start(batch) if start else batch, indices)

    def close(self) -> None:
        self._over = True
        self._orders.put(None)
        if self._thread is not None:
            self._thread.join(_PATIENCE_SECONDS)
        self._source = iter(())
        while not self._results.empty():
            self._results.get()
