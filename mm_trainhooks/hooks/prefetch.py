from __future__ import annotations

from typing import Iterator

from ..base import arguments
from ..base.devices import on_accelerator
from ..data.device_copy import CudaCopier
from ..data.feed import Fetched
from ..data.prefetch import Prefetcher
from ..run.events import Listener
from ..run.protocol import Run


class PrefetchHook(Listener):
    """Receives the next training batches, and copies them to the GPU, while a step computes.

    Args:
        depth: How many batches to keep ready.
    """

    def __init__(self, depth: int = 2) -> None:
        self.depth = arguments.whole_number('depth', depth)

    def on_setup(self, run: Run) -> None:
        prefetching = run.shared(_Prefetching)
        prefetching.depth = max(prefetching.depth, self.depth)


class _Prefetching(Listener):
    def __init__(self, run: Run) -> None:
        self.depth = 0
        self._copier: CudaCopier | None = None
        self._prefetcher: Prefetcher | None = None
        run.batches.fresh_workers = True
        run.batches.filters.insert(0, self._prefetch)

    def on_start(self, run: Run) -> None:
        if on_accelerator(run.device):
            self._copier = CudaCopier(run.device)
        self._ensure_a_worker(run)

    def on_epoch_ready(self, run: Run) -> None:
        self._ensure_a_worker(run)  # a hook may have replaced the loader

    def _ensure_a_worker(self, run: Run) -> None:
        loader = run.loader
        if not loader.num_workers:
            run.patches.set(loader, 'num_workers', 1)
            run.patches.set(loader, 'prefetch_factor', loader.prefetch_factor or 2)
            run.say('PrefetchHook loads samples in one worker process, although num_workers=0: '
                    "a thread would draw from the training step's random generators.")

    def _prefetch(self, source: Iterator[Fetched]) -> Iterator[Fetched]:
        self._stop()
        self._prefetcher = Prefetcher(source, self.depth, self._copier)
        return self._prefetcher

    def _stop(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def on_epoch_end(self, run: Run) -> None:
        self._stop()

    def on_close(self, run: Run) -> None:
        self._stop()
