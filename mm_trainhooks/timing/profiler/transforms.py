"""Times each transform of the training pipeline, without changing what training gets."""
from __future__ import annotations

import contextlib
import multiprocessing
import random
import statistics
import sys
import threading
import time
from collections import defaultdict
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...base import descriptors, forking
from ...base.text import describe_error
from ...data import pipelines
from ...run import UnsupportedError
from ..records import REST

_USUAL_SAMPLES = 64
_MOST_SAMPLES = 4096
_LEAST_SAMPLES = 4
_SAMPLING_SECONDS = 5
_SEARCH_SECONDS = 15
# A call is slow if it takes this many times its transform's median, and this much longer.
_SLOW_RATIO, _SLOW_SECONDS = 10, 0.05


def _without_longest(durations: list[float]) -> float:
    """One call may have opened a database, or been held up by another process."""
    if len(durations) < _LEAST_SAMPLES:
        return sum(durations)
    return (sum(durations) - max(durations)) * len(durations) / (len(durations) - 1)


def _slow_calls(durations: list[float]) -> list[float]:
    usual = statistics.median(durations)
    return [each for each in durations if each > max(_SLOW_RATIO * usual, usual + _SLOW_SECONDS)]


@contextlib.contextmanager
def _noting_set_up(note: Callable[[Any], None]) -> Iterator[None]:
    """Calls `note` if a module was imported or numba compiled, which happens only once."""
    modules, events = len(sys.modules), sys.modules.get('numba.core.event')
    with events.install_timer('numba:compiler_lock', note) if events else contextlib.nullcontext():
        yield
    if len(sys.modules) != modules:
        note(None)


class _Stopwatch:
    """A transform that holds others is charged only with what they leave."""

    def __init__(self) -> None:
        self.durations: dict[str, list[float]] = defaultdict(list)
        self._set_up: dict[str, set[int]] = defaultdict(set)  # which of those, by their place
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
            with _noting_set_up(lambda _: self._set_up[name].add(len(self.durations[name]))):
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

    def summary(self, samples: int) -> dict[str, Any]:
        """Keys of profile.json."""
        transforms, slow_samples = {}, {}
        for name, durations in list(self.durations.items()) if samples else ():
            usual = [each for place, each in enumerate(durations)
                     if place not in self._set_up[name]] or durations
            transforms[name] = _without_longest(usual) * len(durations) / len(usual) / samples
            slow = _slow_calls(usual)
            if slow:
                slow_samples[name] = {'count': len(slow), 'of': samples, 'seconds': sum(slow),
                                      'usual': statistics.median(usual)}
        return {'transforms': transforms, 'slow_samples': slow_samples}


def _sample(dataset: Any, results: Any) -> None:
    torch.set_num_threads(1)  # as in a worker
    stopwatch, count = _Stopwatch(), 0

    def load(most: int, seconds: float) -> None:
        nonlocal count
        deadline = time.monotonic() + seconds
        while count < _LEAST_SAMPLES or (count < most and time.monotonic() < deadline):
            stopwatch.time(REST, '', dataset.__getitem__, order[count % len(order)])
            count += 1

    try:
        descriptors.unshare(keep=results.fileno())
        order = random.sample(range(len(dataset)), min(len(dataset), _MOST_SAMPLES))
        dataset[order[-1]]
        with stopwatch.watching(dataset):
            load(_USUAL_SAMPLES, _SAMPLING_SECONDS)
            if results.recv():  # not before: it would take a CPU from the steps that are timed
                load(len(order), _SEARCH_SECONDS)
        results.send(stopwatch.summary(count))
    except Exception as error:
        results.send(describe_error(error))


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
        self._results, sender = context.Pipe()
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

    def finish(self, search: bool) -> None:
        """With `search`, it first waits for more samples, since slow ones may be rare."""
        if self._process is not None:
            with contextlib.suppress(OSError):  # it has failed
                self._results.send(search)

    def ready(self, patience: float = 0) -> bool:
        return self._process is None or self._results.poll(patience)

    def result(self) -> dict[str, Any] | str:
        """What the transforms cost, or why that is unknown."""
        if self._process is None:
            return self._stopwatch.summary(self._samples)
        try:
            return self._results.recv() if self.ready() else 'its samples took too long to load'
        except (EOFError, OSError):
            return 'the process that loaded its samples died'

    def close(self) -> None:
        self._undo.close()
