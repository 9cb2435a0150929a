"""Writes `debug_ep{epoch}.pth` when a step raises. Such a file is never resumed from."""
from __future__ import annotations

import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..base.devices import gpu_or_none
from ..data.datasets import DrawnIndices
from ..data.seeding import generator_states
from ..run import UnsupportedError
from ..run.events import Listener, Step
from ..run.protocol import Run
from . import format, objects, store
from .plain import Keys, to_plain
from .snapshot import on_cpu


def debug_path(work_dir: Path, epoch: int, rank: int) -> Path:
    """A file for each rank, or the peers of a crashed rank would overwrite its report."""
    return work_dir / f'debug_ep{epoch}{f"_rank{rank}" if rank else ""}.pth'


def _readable(keys: Keys, value: Any) -> Any:
    """Data samples, DataContainers, boxes and points, as values that load safely."""
    if isinstance(value, type):
        return repr(value)
    if hasattr(value, 'to_dict'):
        return to_plain(value.to_dict(), _readable)[0]
    for name in ('tensor', 'data'):
        if hasattr(value, name) and not isinstance(getattr(value, name), (memoryview, type(value))):
            return to_plain(getattr(value, name), _readable)[0]
    return repr(value)[:1000]


def _packed(batch: Any) -> Any:
    """The same tensors once more, with what it takes to rebuild the objects around them."""
    try:
        return None if batch is None else objects.pack(batch)
    except (TypeError, RecursionError):
        return None


class CrashRecorder(Listener):
    def __init__(self, run: Run) -> None:
        self._gpu = gpu_or_none(run.device)
        self._generators: dict[str, Any] | None = None

    def on_step_begin(self, run: Run, step: Step) -> None:
        if run.batches.seeds is None:  # then no key says how this step was seeded
            self._generators = generator_states(self._gpu)

    def on_error(self, run: Run, error: BaseException) -> None:
        if (run.step is None or not isinstance(error, Exception)
                or isinstance(error, UnsupportedError)):
            return
        path = debug_path(run.work_dir, run.step.position.epoch, run.ranks.rank)
        owner = run.find(store.Owner)
        write = owner.write if owner else store.write
        try:
            try:
                write(self._record(run, run.step, error, tensors=True), path)
            except RuntimeError:  # after a device-side assert, nothing can be read from CUDA
                write(self._record(run, run.step, error, tensors=False), path)
        except Exception as second:  # the original error matters more
            run.logger.error('%s could not be written: %s', path, second)
        else:
            run.logger.error('Training %s failed on rank %d. Its batch, weights and '
                             'traceback are in %s, which `mm-trainhooks replay` takes.',
                             run.step.position.advanced(), run.ranks.rank, path)

    def _record(self, run: Run, step: Step, error: Exception, tensors: bool) -> dict[str, Any]:
        seeds = run.batches.seeds
        record = {
            'meta': {**step.position._asdict(), run.state.config_key: run.config_text,
                     'seed': run.seed},
            'traceback': ''.join(traceback.format_exception(type(error), error,
                                                            error.__traceback__)),
            'rank': run.ranks.rank,
            'world_size': run.ranks.size,
            'position': step.position._asdict(),
            'phase': run.phase,
            'indices': step.indices,
            'step_key': seeds and seeds.stage('step', step.position.iter),
            'batch_key': run.batches.order.key(back=step.batch is not None),
            'generators': None if step.batch is None else self._generators,
            'drawn_indices': DrawnIndices(run.loader.dataset).state_dict(),
            'batch': step.batch if tensors else None,
            'packed_batch': _packed(step.batch) if tensors else None,
            'state_dict': run.model.state_dict() if tensors else {},
        }
        record, conversions = to_plain(record, _readable)
        stamp = record['meta'][format.KEY] = {'format': format.FORMAT, 'conversions': conversions}
        owner = run.find(store.Owner)
        if owner is not None:
            stamp.update(run=owner.run, line=asdict(owner.line))
        return on_cpu(record)
