"""Follows the memory of the trainer, its workers and its GPU, and warns when one keeps growing."""
from __future__ import annotations

import math
import multiprocessing
import os
import threading
import time
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ..base import memory, units
from ..base.arguments import describe_duration
from ..base.devices import on_accelerator
from ..base.text import name_some
from ..run.events import Listener, Step
from ..run.protocol import Run
from .clock import PhaseClock
from .growth import Readings, Trend

# Readings come at a fiftieth of the launch's age, within these bounds.
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 30.0
_MOST_OF_A_CPU = 0.05  # large workers are slow to read, and can map no memory meanwhile
_WARN_AGAIN_AT = 0.25  # of the time that was left
_ADVICE = {
    'trainer': 'Look for a list or a hook that keeps losses, outputs or batches.',
    'workers': 'Workers copy the annotations that they read: add `ShareAnnotationsHook`. If the '
               'config has it, look for a cache in the dataset or a transform.',
    'device': 'Look for a list or a hook that keeps tensors without `.item()` or `.cpu()`.'}


class _Sample(NamedTuple):
    """What only the training thread may ask for."""

    time: float
    workers: list[int]
    device: tuple[int, int] | None  # allocated, and room
    run_left: float  # seconds
    workers_left: float


class MemoryWatch(Listener):
    """`latest` has bytes under the names of the timing files. Reading is done in a thread."""

    def __init__(self, run: Run) -> None:
        self.latest: dict[str, int] = {}
        self.warnings: dict[str, dict[str, Any]] = {}  # `headline`, `advice` and `seconds_left`
        self._run = run
        self._clock = run.shared(PhaseClock)
        self._own: dict[str, Readings] = defaultdict(Readings)
        self._workers: dict[int, Readings] = {}
        self._began: float | None = None
        self._due = 0.0
        self._reader: threading.Thread | None = None

    def on_step_end(self, run: Run, step: Step) -> None:
        now = time.monotonic()
        if now < self._due or (self._reader is not None and self._reader.is_alive()):
            return
        self._began = self._began or now
        self._due = now + min(max((now - self._began) / 50, _LEAST_SECONDS), _MOST_SECONDS)
        self._reader = threading.Thread(target=self._read, args=(self._moment(run, now),),
                                        name='mm_trainhooks-memory', daemon=True)
        self._reader.start()

    def _moment(self, run: Run, now: float) -> _Sample:
        device = None
        if on_accelerator(run.device):
            device = (torch.cuda.memory_allocated(run.device),
                      torch.cuda.get_device_properties(run.device).total_memory
                      - torch.cuda.max_memory_allocated(run.device))
        steps = worker_steps = run.max_iters - run.position.iter
        if run.by_epoch and not run.loader.persistent_workers:
            worker_steps = len(run.loader) - run.position.inner_iter
        pace = self._clock.seconds_left(1) or 0
        workers = [child.pid for child in multiprocessing.active_children()
                   if child.pid and not child.name.startswith('mm_trainhooks')]
        return _Sample(now, workers, device, steps * pace, worker_steps * pace)

    def _read(self, sample: _Sample) -> None:
        held = {'trainer': memory.held()}
        workers = {pid: memory.private(pid) for pid in sample.workers}
        room = memory.room()
        self._due = max(self._due, sample.time + time.thread_time() / _MOST_OF_A_CPU)
        if room is None:
            return
        if sample.device is not None:
            held['device'] = sample.device[0]
        for name, value in {**held, 'room': room}.items():
            self._own[name].add(sample.time, value)
        self._workers = {pid: self._workers.get(pid) or Readings() for pid in workers}
        for pid, value in workers.items():
            self._workers[pid].add(sample.time, value)
        if workers:
            held['workers'] = sum(workers.values())
        self.latest = {f'memory_{name}': value for name, value in held.items()}
        self._judge(sample, room)

    def _judge(self, sample: _Sample, room: int) -> None:
        trainer, device = self._own['trainer'].trend(), self._own['device'].trend()
        trends = {pid: readings.trend() for pid, readings in self._workers.items()}
        workers = {pid: trend for pid, trend in trends.items() if trend}
        on_host = [*workers.values(), *([trainer] if trainer else [])]
        if on_host:
            # The node's other ranks most likely grow too, which shows in the room that is left.
            left = room / max(sum(trend.rate for trend in on_host),
                              -self._own['room'].change_since(min(each.since for each in on_host)))
        if trainer:
            self._warn('trainer', f'the trainer (process {os.getpid()})', [trainer], left, sample)
        # Workers that end with their epoch give it all back.
        if workers and (sample.workers_left == sample.run_left or left < sample.workers_left):
            self._warn('workers', f"the loader's workers (process {name_some(map(str, workers))})",
                       list(workers.values()), left, sample)
        if device and sample.device:
            self._warn('device', str(self._run.device), [device], sample.device[1] / device.rate,
                       sample)

    def _warn(self, kind: str, who: str, trends: list[Trend], left: float, sample: _Sample) -> None:
        if left >= _WARN_AGAIN_AT * self.warnings.get(kind, {}).get('seconds_left', math.inf):
            return
        ranks, rate = self._run.ranks, sum(each.rate for each in trends)
        warning = {
            'seconds_left': left,
            'headline': f'The memory of {who}{f" on rank {ranks.rank}" * (ranks.size > 1)} keeps '
                        f'growing, by {units.size(60 * rate)} a minute.',
            'advice': f'At that rate it reaches the limit in {describe_duration(round(left))}'
                      f'{", after training has ended" * (left > sample.run_left)}. {_ADVICE[kind]}'}
        self.warnings = {**self.warnings, kind: warning}
        if ranks.is_main:
            self._run.warn(describe(warning))

    def on_close(self, run: Run) -> None:
        if self._reader is not None:
            self._reader.join(1)


def describe(warning: dict[str, Any]) -> str:
    return f'{warning["headline"]} {warning["advice"]}'.replace('`', '')
