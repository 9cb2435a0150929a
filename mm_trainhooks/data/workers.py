"""Keeps loader workers alive when a whole job is signalled, so that the trainer can save."""
from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from multiprocessing import resource_tracker
from typing import Callable, Iterator

from torch.utils.data import DataLoader

from ..base import streams
from ..base.patching import Patches
from ..base.process import STOP_SIGNALS


class _ShieldedInit:
    def __init__(self, user_init: Callable[[int], None] | None) -> None:
        self.user_init = user_init
        self.trainer_pid = os.getpid()

    def __call__(self, worker_id: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        streams.outlive_reader(Patches(), any_error=True)
        threading.Thread(target=self._exit_with_trainer, args=(os.getppid(),), daemon=True).start()
        if self.user_init is not None:
            self.user_init(worker_id)

    def _exit_with_trainer(self, parent: int) -> None:
        # Under forkserver the parent isn't the trainer, hence both tests.
        with contextlib.suppress(OSError):
            while os.getppid() == parent:
                os.kill(self.trainer_pid, 0)
                time.sleep(0.5)
        os._exit(0)


@contextlib.contextmanager
def shielded_start(loader: DataLoader) -> Iterator[None]:
    """Workers started in here inherit blocked signals, and ignore them from then on."""
    context = loader.multiprocessing_context or multiprocessing
    if context.get_start_method(allow_none=False) != 'fork':
        resource_tracker.ensure_running()  # its first start unblocks signals
    user_init = loader.worker_init_fn
    loader.worker_init_fn = _ShieldedInit(user_init)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = user_init
