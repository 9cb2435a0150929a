"""Chooses a safe moment to fork a process that has just taken part in a collective."""
from __future__ import annotations

import multiprocessing

from torch.utils.data import DataLoader

from . import native_threads
from .ranks import rank_and_size

_PATIENCE_SECONDS = 0.1


def before_workers(loader: DataLoader) -> None:
    if loader.num_workers and (
            loader.multiprocessing_context or multiprocessing).get_start_method() == 'fork':
        wait_until_safe()


def wait_until_safe() -> None:
    """A child that is forked while a thread of gloo's enters Python hangs before its first line.

    It inherits the lock on the interpreter's list of threads.
    """
    if rank_and_size()[1] > 1:
        native_threads.wait_for_rest(_PATIENCE_SECONDS)
