"""Times each transform of the training pipeline, without changing what training gets."""
from __future__ import annotations

import contextlib
import multiprocessing
import random
import threading
import time
from collections import defaultdict
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...base import forking
from ...data import pipelines
from ...run import UnsupportedError
from . import descriptors

REST = 'dataset, outside the transforms'
_MOST_SAMPLES = 64
_LEAST_SAMPLES = 4
_SAMPLING_SECONDS = 5


def _without_longest(durations: list[float]) -> float:
    """One call may have compiled something: numba takes half a minute in mmdet3d's pipelines."""
    if len(durations) < _LEAST_SAMPLES:
        return sum(durations)
    return (sum(durations) - max(durations)) * len(durations) / (len(durations) - 1)


class _Stopwatch:
    """A transform that holds others is charged only with what they leave."""

    def __init__(self) -> None:
        self.durations: dict[str, list[float]] = defaultdict(list)
        self._thread = threading.local()

    def start(self) -> tuple[float, float]:
        outer, self._thread.inner = getattr(self._thread, 'inner', 0.0), 0.0
        return outer, time.perf_counter()

    def stop(self, name: str, start: tuple[float, float]) -> None:
        outer, started = start
        seconds = time.perf_counter() - started
        self.durations[name].append(seconds - self._thread.inner)
        self._thread.inner = outer + seconds

    def time(self, name: str, path: str, call: Callable[..., Any], /, *args: Any,
             **kwargs: Any) -> Any:
        start = self.start()
        try:
            return call(*args, **kwargs)
        finally:
            self.stop(name, start)

    @contextlib.contextmanager
    def watching(self, dataset: Any) -> Iterator[None]:
        pipelines.watch(dataset, self.time)
        try:
            yield
        finally:
            pipelines.unwatch(dataset, self.time)

    def per_sample(self, samples: int) -> dict[str, float]:
        return {name: _without_longest(durations) / samples
                for name, durations in list(self.durations.items()) if samples}


def _sample(dataset: Any, results: Any) -> None:
    torch.set_num_threads(1)  # as in a worker
    stopwatch, count = _Stopwatch(), 0

    def load() -> Any:
        return dataset[random.randrange(len(dataset))]

    try:
        descriptors.unshare()
        load()
        deadline = time.monotonic() + _SAMPLING_SECONDS
        with stopwatch.watching(dataset):
            while count < _LEAST_SAMPLES or (count < _MOST_SAMPLES and time.monotonic() < deadline):
                stopwatch.time(REST, '', load)
                count += 1
        results.send(stopwatch.per_sample(count))
    except Exception as error:
        results.send(f'{type(error).__name__}: {error}')


class TransformTimer:
    """Workers are out of reach once started, so one more process loads samples and drops them.

    A loader without workers may have a dataset that cannot be forked; there it is the samples
    of training itself that are timed.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._samples = 0
        self._stopwatch = _Stopwatch()
        self._undo = contextlib.ExitStack()
        self._process: Any = None
        self._fetch: tuple[float, float] | None = None
        if not loader.num_workers:
            self._undo.enter_context(self._stopwatch.watching(loader.dataset))
            return
        if isinstance(loader.dataset, IterableDataset):
            raise UnsupportedError("reading a stream could use up training's samples, so that "
                                   'takes num_workers=0')
        context: Any = loader.multiprocessing_context or multiprocessing
        self._results, sender = context.Pipe(duplex=False)
        self._undo.callback(self._results.close)
        with sender:
            self._process = context.Process(target=_sample, args=(loader.dataset, sender),
                                            name='mm_trainhooks-transforms', daemon=True)
            forking.before_workers(loader)
            self._process.start()
        self._undo.callback(self._process.join, 10)
        self._undo.callback(self._process.kill)

    def fetch_begins(self) -> None:
        self._fetch = self._stopwatch.start()

    def fetch_ends(self, samples: int) -> None:
        if self._fetch is not None:
            self._stopwatch.stop(REST, self._fetch)
            self._fetch, self._samples = None, self._samples + samples

    def ready(self, patience: float = 0) -> bool:
        return self._process is None or self._results.poll(patience)

    def result(self) -> dict[str, float] | str:
        """Seconds a sample for each transform, or why there are none."""
        if self._process is None:
            return self._stopwatch.per_sample(self._samples)
        try:
            return self._results.recv() if self.ready() else 'its samples took too long to load'
        except (EOFError, OSError):
            return 'the process that loaded its samples died'

    def close(self) -> None:
        self._undo.close()
