"""Lets the watching process see into loader workers: their stacks, and the sample being loaded.

Each worker keeps one deleted file open, which the watcher finds through /proc. It begins with the
sample, and faulthandler appends the stacks.
"""
from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

from torch.utils.data import get_worker_info

from ..base.process import descendants

DUMP_SIGNAL = signal.SIGURG  # ignored by default, so a late one does no harm
_PREFIX = 'mm_trainhooks-worker-'
_NOTE_BYTES = 256


class Watched:
    """A `worker_init_fn`."""

    def __init__(self, user_init: Callable[[int], None] | None) -> None:
        self.user_init = user_init

    def __call__(self, worker_id: int) -> None:
        with contextlib.suppress(OSError):  # a full /tmp must not end training
            _open_to_view(worker_id)
        if self.user_init is not None:
            self.user_init(worker_id)


def _open_to_view(worker_id: int) -> None:
    descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
    os.unlink(path)

    def note(sample: str) -> None:
        text = f'{worker_id} {time.time()} {sample}'.encode(errors='replace')
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, text[:_NOTE_BYTES].ljust(_NOTE_BYTES), 0)

    note('')
    os.lseek(descriptor, _NOTE_BYTES, os.SEEK_SET)
    faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)
    dataset = getattr(get_worker_info(), 'dataset', None)

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def load(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self is not dataset or not args:
                return method(self, *args, **kwargs)
            note(str(args[0]))
            try:
                return method(self, *args, **kwargs)
            finally:
                note('')
        return load

    # Only this worker's copy of the class changes.
    for name in ('__getitem__', '__getitems__'):
        method = getattr(type(dataset), name, None)
        if method is not None:
            with contextlib.suppress(TypeError):  # a built-in class, such as list
                setattr(type(dataset), name, noting(method))


class Worker(NamedTuple):
    pid: int
    file: Path

    def ask_for_stacks(self) -> None:
        with contextlib.suppress(OSError):
            os.kill(self.pid, DUMP_SIGNAL)

    def size(self) -> int:
        with contextlib.suppress(OSError):
            return self.file.stat().st_size
        return 0

    def read(self, start: int) -> tuple[str, str, float, str]:
        """Its name, the sample being loaded if any, for how long, and its stacks from `start`."""
        content = self.file.read_bytes()
        number, since, sample = content[:_NOTE_BYTES].decode(errors='replace').split(' ', 2)
        return (f'loader worker {number} (process {self.pid})', sample.strip(),
                time.time() - float(since), content[start:].decode(errors='replace'))


def workers_of(trainer: int) -> list[Worker]:
    found = []
    for pid in descendants(trainer):
        with contextlib.suppress(OSError):
            for file in Path(f'/proc/{pid}/fd').iterdir():
                with contextlib.suppress(OSError):
                    if os.path.basename(os.readlink(file)).startswith(_PREFIX):
                        found.append(Worker(pid, file))
    # What a worker forks inherits its file.
    inherited = {child for worker in found for child in descendants(worker.pid)}
    return [worker for worker in found if worker.pid not in inherited]
