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

    It does nothing if the training loader has no workers.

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
        self._run = run
        self._copier: CudaCopier | None = None
        self._prefetcher: Prefetcher | None = None
        run.batches.fresh_workers = True
        run.batches.filters.insert(0, self._prefetch)

    def on_start(self, run: Run) -> None:
        if on_accelerator(run.device):
            self._copier = CudaCopier(run.device)

    def _prefetch(self, source: Iterator[Fetched]) -> Iterator[Fetched]:
        self._stop()
        run = self._run
        if not run.loader.num_workers:
            # A worker of ours would miss what hooks change in the dataset. A thread would draw
            # from the random generators of the training step.
            if run.ranks.is_main:
                run.warn_once('prefetch', (
                    'PrefetchHook does nothing, because the training loader has num_workers=0, and '
                    'loading ahead could change the samples. Give the loader at least one worker.'))
            return source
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
