"""Keeps this rank's timing file up to date."""
from __future__ import annotations

import os
import resource
import socket
import sys
import threading
import time
from typing import Any

import torch

from ..base import side_files
from ..base.devices import on_accelerator
from ..base.patching import class_names
from ..base.process import process_start
from ..logs.journal import timestamp_in
from ..logs.scalars import ScalarLog
from ..run.events import Listener, Step
from ..run.protocol import Run
from . import phases, records
from .clock import PhaseClock, TimedStep, Totals
from .memory_watch import MemoryWatch
from .series import Series

_CURVES = {'total_loss': 'loss', 'grad_norm': 'grad_norm'}  # `loss` is taken, by the phase
_MIXED_PRECISION = {'AmpOptimWrapper', 'ApexOptimWrapper', 'Fp16OptimizerHook'}
_FIRST_WRITE_SECONDS = 5
_WRITE_SECONDS = 30


def _usable_cpus() -> int:
    if hasattr(os, 'sched_getaffinity'):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _has_mixed_precision(run: Run) -> bool:
    wrapper: Any = getattr(run.runner, 'optim_wrapper', None)
    owners = (*run.hooks, *(wrapper.values() if hasattr(wrapper, 'values')
                            else [wrapper]))
    return (any(class_names(owner) & _MIXED_PRECISION for owner in owners)
            or any(getattr(module, 'fp16_enabled', False) for module in run.model.modules())
            or any(each.dtype in (torch.float16, torch.bfloat16)
                   for each in run.model.parameters()))


def _imports_ended(run: Run) -> float | None:
    """MMEngine builds its hooks before the dataset. An MMCV script takes a timestamp before it."""
    if run.stack == 'mmcv':
        return timestamp_in(str(getattr(run.runner, 'timestamp', '')))
    return min((hook.built_at for hook in run.hooks
                if isinstance(hook, Listener) and hasattr(hook, 'built_at')), default=None)


def _as_keys(totals: Totals) -> dict[str, Any]:
    return {'steps': totals.steps, 'samples': totals.samples, 'phases': totals.seconds,
            'epoch_start_wait': totals.epoch_start_wait}


class Recorder(Listener):
    """Rank 0 keeps the history of the run; the others keep the totals of their last launch."""

    def __init__(self, run: Run) -> None:
        self.continues_run = False  # even if this launch finds no checkpoint
        self.peak_memory = 0
        self._run = run
        self._clock = run.shared(PhaseClock)
        self._memory = run.shared(MemoryWatch)
        self._path = records.rank_path(run.work_dir, run.ranks.rank)
        self._launch: dict[str, Any] = {}
        self._earlier: list[dict[str, Any]] = []
        self._series = Series()
        self._unrecorded = 0.0  # from the start of the process to that of the clock
        self._startup: dict[str, float] = {}  # the parts of that time
        self._born = time.time()
        self._request: tuple[int, Totals] | None = None
        self._due = 0.0
        self._writer: threading.Thread | None = None

    def on_ready(self, run: Run) -> None:
        self.begin(run, whole=True)

    def begin(self, run: Run, whole: bool) -> None:
        """Every rank enters. `whole` is False if the launch has been training untimed."""
        if self._launch:
            return
        self._scalars = run.shared(ScalarLog)
        self._on_cuda = on_accelerator(run.device)
        started = min(process_start(), self._born) if whole else self._born
        if run.ranks.is_main:
            self._clock.readers.append(self._add_point)
            self._clock.take_notes = self._curves
            started = max(started, min(self._take_up_history(run), self._born))
        self._unrecorded = self._born - started
        imported = _imports_ended(run) if whole else None
        # A timestamp counts whole seconds. One from before this launch is a fixed name.
        if imported is not None and imported > started - 1:
            imports = min(max(imported - started, 0), self._unrecorded)
            self._startup = {'imports': imports, 'dataset': self._unrecorded - imports}
        loader = run.loader
        self._launch = {
            'id': run.ranks.share(os.urandom(8).hex()), 'whole': whole, 'started': started,
            'state': 'running', 'stack': run.stack, 'host': socket.gethostname(),
            'device': torch.cuda.get_device_name(run.device) if self._on_cuda else 'cpu',
            'world_size': run.ranks.size, 'cpus': _usable_cpus(),
            'num_workers': loader.num_workers,
            'persistent_workers': bool(loader.persistent_workers),
            'mixed_precision': _has_mixed_precision(run),
            'by_epoch': run.by_epoch, 'first_iter': run.position.iter, 'max_iters': run.max_iters}
        self._due = time.monotonic() + _FIRST_WRITE_SECONDS
        self.write()

    def _take_up_history(self, run: Run) -> float:
        """Returns when the launch before this one ended."""
        record: dict[str, Any] = {}
        try:
            record = records.read(self._path) if run.resumed or self.continues_run else {}
        except side_files.DamagedFileError as error:
            side_files.set_aside(error, 'The timing history starts over.', run.warn)
        except (side_files.NewerFormatError, OSError) as error:
            run.warn(f'The timing history starts over: {error}.')
        self._earlier = record.get('launches', [])
        self._series = Series(record.get('points'), record.get('width', 1))
        for launch in self._earlier:
            self._clock.earlier_steps += max(launch['last_iter'] - launch['first_iter'], 0)
            self._clock.earlier_overhead += sum(launch['wall'].get(kind, 0)
                                                for kind in phases.RECURRING)
        return self._earlier[-1]['updated'] if self._earlier else 0

    def note_request(self) -> None:
        """The steps from here on are also totalled apart, for whoever asks about the present."""
        self._request = self._run.position.iter, self._clock.totals.since(Totals())

    def _curves(self) -> dict[str, float]:
        values: dict[str, float] = dict(self._memory.latest)
        for name, logged_as in _CURVES.items():
            value = self._scalars.latest(logged_as)
            if value is not None:
                values[name] = value
        return values

    def _add_point(self, step: TimedStep) -> None:
        self._series.add(len(self._earlier), step.iteration,
                         {**step.seconds, 'time': sum(step.seconds.values()), **step.notes})

    def on_step_outputs(self, run: Run, step: Step) -> None:
        # MMEngine's logger resets the peak, so it is read just before that has its turn.
        if self._on_cuda and self._scalars.is_due(step.position.iter + 1,
                                                  step.position.inner_iter + 1):
            self.measure_memory()

    def measure_memory(self) -> int:
        if self._on_cuda:
            peak = torch.cuda.max_memory_allocated(self._run.device)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == 'darwin' else 1024
        self.peak_memory = max(self.peak_memory, peak)
        return self.peak_memory

    def on_step_end(self, run: Run, step: Step) -> None:
        if (time.monotonic() >= self._due and self._has_news
                and not (self._writer and self._writer.is_alive())):
            self._due = time.monotonic() + _WRITE_SECONDS
            self._writer = threading.Thread(target=self._store, args=(self._encode(),),
                                            name='mm_trainhooks-timing', daemon=True)
            self._writer.start()

    @property
    def _has_news(self) -> bool:
        """Until it has timed a step, a rank keeps the launch that the verdict is still on."""
        return self._run.ranks.is_main or self._clock.totals.steps > 0

    def write(self) -> None:
        if self._writer is not None:
            self._writer.join(_WRITE_SECONDS)
        if self._has_news:
            self._store(self._encode())

    def _encode(self) -> str:
        totals, wall = self._clock.totals, self._clock.wall_so_far()
        wall['starting'] = wall.get('starting', 0) + self._unrecorded
        launch = {**self._launch, 'updated': time.time(), 'last_iter': self._run.position.iter,
                  **_as_keys(totals), 'wall': wall, 'peak_memory': self.measure_memory(),
                  'memory_growth': self._memory.warnings}
        if self._clock.warmup:  # or the first batch counts with the steps
            self._startup['first_batch'] = self._clock.first_batch
        launch['startup'] = self._startup
        if self._request is not None:
            iteration, before = self._request
            launch['since_request'] = {'requested_at': iteration, **_as_keys(totals.since(before))}
        return records.encode({'launches': [*self._earlier, launch], 'width': self._series.width,
                               'points': self._series.points})

    def _store(self, text: str) -> None:
        try:
            records.write(self._path, text)
        except OSError as error:  # a full disk must not end training
            self._run.warn_once('timing', f'{self._path} could not be written: {error}')

    def on_end(self, run: Run) -> None:
        self._launch['state'] = 'finished' if run.complete else 'cancelled'

    def on_error(self, run: Run, error: BaseException) -> None:
        if self._launch:
            self._launch['state'] = 'failed'

    def on_close(self, run: Run) -> None:
        if 'id' not in self._launch:
            return
        if self._launch['state'] == 'running':
            self._launch['state'] = 'suspended'
        if self._launch['state'] != 'failed':  # or the device may raise in its turn
            self._clock.catch_up()
        self.write()
