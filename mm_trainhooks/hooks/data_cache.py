from __future__ import annotations

import os
import re
import time
from typing import Any, Sequence

from torch.utils.data import DataLoader

from ..base import arguments, units
from ..data import shared_memory
from ..data.cache import FileCache
from ..data.cache_filler import LARGEST_FILE, Filler
from ..data.file_backend import FileBackend, serve, serve_workers
from ..run.events import Listener
from ..run.protocol import Run

_PROGRESS_SECONDS = 10.0
# Workers hand their batches over through shared memory, and die when there is none.
_MOST_OF_FREE = 0.8
_SIZE = re.compile(r'(\d+(?:\.\d*)?)\s*(?:([kmgt])(ib|b)?|b)?')


class DataCacheOperator(Listener):
    """Keeps a split's files in shared memory, one copy a node, behind the stack's file back end.

    Args:
        data_root: The dataset's folder.
        split: A folder inside it, or a list of them.
        max_bytes: The most to keep, as a number or as ``'20GiB'``. By default, half of the free
            shared memory. Other files are read from storage.
    """

    def __init__(self, data_root: str | os.PathLike[str], split: str | Sequence[str],
                 max_bytes: int | str | None = None) -> None:
        if isinstance(data_root, str) and arguments.is_url(data_root):
            raise ValueError(f'data_root={data_root!r} is remote, where a changed file cannot be '
                             'noticed; give a local or mounted folder')
        self.data_root = arguments.local_folder('data_root', data_root)
        parts: list[Any] = list(split) if isinstance(split, (list, tuple)) else [split]
        if not parts or not all(isinstance(part, (str, os.PathLike)) for part in parts):
            raise ValueError(f"split={split!r} is not a folder or a list of them; try 'training' "
                             "or ['samples', 'sweeps']")
        self.split = [os.fspath(part) for part in parts]
        self.max_bytes = None if max_bytes is None else _size(max_bytes)
        self._cache: FileCache | None = None

    def on_setup(self, run: Run) -> None:
        # Not in the constructor: tools/test.py builds hooks where there is no training data.
        if not self.data_root.is_dir():
            raise ValueError(f'data_root={str(self.data_root)!r} does not exist; give the '
                             "dataset's folder")
        for part in self.split:
            if not (self.data_root / part).is_dir():
                there = sorted(path.name for path in self.data_root.iterdir() if path.is_dir())
                raise ValueError(f'split={part!r} is not a folder in {self.data_root}; use one of '
                                 f"{there[:20]}, or '.' for all of it")
        run.batches.fresh_workers = True

    def on_weights(self, run: Run) -> None:
        """Runs before signals are trapped, so that a job can be ended while it fills."""
        if run.nothing_to_do:
            return
        try:
            descriptor, writer = shared_memory.open_on_each_node(run.ranks)
        except OSError as error:
            run.warn(f'DataCacheOperator keeps nothing, for lack of shared memory: {error}.')
            return
        try:
            self._fill(run, descriptor if writer else None)
            self._cache = FileCache(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    def _budget(self, run: Run) -> int:
        free = shared_memory.free_bytes()
        if self.max_bytes is None:
            return free // 2
        most = int(free * _MOST_OF_FREE)
        if self.max_bytes > most:
            run.logger.warning(f'max_bytes={self.max_bytes} is cut to {units.size(most)}: only '
                               f'{units.size(free)} of shared memory is free, and the '
                               "loader's workers need some.")
        return min(self.max_bytes, most)

    def _fill(self, run: Run, descriptor: int | None) -> None:
        """Every rank enters, each node's writer with the descriptor."""
        began = time.monotonic()
        folders = [self.data_root / part for part in self.split]
        run.say(f'DataCacheOperator is reading {", ".join(map(str, folders))} into shared memory.')
        filler = None if descriptor is None else Filler(
            descriptor, folders, self._budget(run), run.shared(FileBackend).read)
        try:
            # In rounds, so that no rank waits in one collective for as long as the filling takes.
            while True:
                done = filler is None or filler.wait(_PROGRESS_SECONDS)
                reports = run.ranks.all_gather((done, filler and _describe(filler, done)))
                lines = [line for _, line in reports if line]
                if all(done for done, _ in reports):
                    break
                run.say(f'DataCacheOperator: {_by_node(lines)}.')
        finally:
            if filler is not None:
                filler.abandon()
        took = arguments.describe_duration(time.monotonic() - began)
        run.say(f'DataCacheOperator is ready after {took}: {_by_node(lines)}.')

    def on_start(self, run: Run) -> None:
        self._serve(run)

    def on_epoch_ready(self, run: Run) -> None:
        self._serve(run)  # a hook may have replaced the loader

    def _serve(self, run: Run) -> None:
        if self._cache is None:
            return
        backend, patches = run.shared(FileBackend), run.patches
        serve(self._cache, backend, patches)
        for loader in (run.loader, *run.val_loaders):
            if isinstance(loader, DataLoader):
                serve_workers(loader, self._cache, backend, patches)

    def on_close(self, run: Run) -> None:
        if self._cache is not None:
            self._cache.close()
            self._cache = None


def _size(value: Any) -> int:
    if not isinstance(value, str):
        return arguments.whole_number('max_bytes', value, least=0)
    match = _SIZE.fullmatch(value.strip().lower())
    if match is None:
        raise ValueError(f"max_bytes={value!r} is not a size; try '20GiB', '500MB' or 20 * 2**30")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == 'b' else 1024  # a bare G is binary, as in Slurm
    return int(float(number) * base ** ' kmgt'.index(prefix or ' '))


def _describe(filler: Filler, done: bool) -> str:
    if not filler.listed:
        return f'{filler.found:,} files found so far'
    text = f'{filler.kept:,} of {filler.found:,} files, {units.size(filler.kept_bytes)}'
    beyond = filler.found - filler.kept - filler.unreadable - filler.too_large
    left = [f'{count:,} {reason}' for count, reason in (
        (beyond, f'beyond the budget of {units.size(filler.budget)}'),
        (filler.too_large, f'larger than {units.size(LARGEST_FILE)}'),
        (filler.unreadable, 'unreadable or changing')) if count]
    return f'{text} (left in storage: {", ".join(left)})' if done and left else text


def _by_node(lines: list[str]) -> str:
    if len(lines) == 1:
        return lines[0]
    return '; '.join(f'{line} on {lines.count(line)} of {len(lines)} nodes'
                     for line in dict.fromkeys(lines))
