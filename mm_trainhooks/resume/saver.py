"""Saves resume checkpoints, in the background or at once."""
from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Callable, NamedTuple

import torch

from ..checkpoints.snapshot import Snapshotter
from ..checkpoints.store import Store
from ..run.events import Position
from ..run.protocol import Run
from ..run.state import Checkpoint
from .collector import NonFiniteError
from .resumer import Resumer
from .settings import Settings

# Until a save has been timed: slow network storage, and Adam's two moments beside the weights.
_GUESSED_BYTES_PER_SECOND = 100e6
_STATE_PER_WEIGHT = 3


class _Save(NamedTuple):
    position: Position
    validation_pending: bool
    ended: str | None


class Saver:
    """Every rank makes the same calls. `saved(path, seconds, error)` is told on rank 0."""

    def __init__(self, run: Run, resumer: Resumer,
                 saved: Callable[[Path | None, float, str | None], None]) -> None:
        settings = run.shared(Settings)
        self._run = run
        self._collector = resumer.collector
        self._saved = saved
        self._store = Store(settings.folder, resumer.owner, settings.keep, run.state.note_latest,
                            run.warn)
        self._store.rewind = settings.rewind
        self._snapshotter = Snapshotter()
        self._writer = ThreadPoolExecutor(1, 'mm_trainhooks-writer')
        self._write: Future[tuple[Path, float]] | None = None
        self.latest = Path(resumer.choice.path) if run.resumed and resumer.choice.path else None
        self._begun = self._now() if resumer.already_saved else None
        self._durable = self._begun
        if resumer.already_saved and run.ranks.is_main and self.latest is not None and (
                self.latest.parent == settings.folder):
            self._store.point_at(self.latest)  # the work dir may have moved

    def _now(self, ended: str | None = None) -> _Save:
        return _Save(self._run.position, self._run.validation_pending, ended)

    def guess_seconds(self) -> float:
        size = sum(parameter.numel() * parameter.element_size()
                   for parameter in self._run.model.parameters()
                   if not torch.nn.parameter.is_lazy(parameter))
        return _STATE_PER_WEIGHT * size / _GUESSED_BYTES_PER_SECOND

    def save_in_background(self) -> None:
        if self._begun != self._now():
            self._begin(self._now(), self._snapshotter.take)

    def save_now(self, ended: str | None = None) -> None:
        """No rank returns before the file is durable. All raise if it cannot be written."""
        moment = self._now(ended)
        if self._settled() == moment:
            return
        self._begin(moment, self._snapshotter.take_briefly)
        self._run.ranks.decide(lambda: self._finish(insist=True))

    @property
    def began_at_this_iteration(self) -> bool:
        return self._begun is not None and self._begun.position.iter == self._run.position.iter

    def durable_at_this_iteration(self) -> bool:
        durable = self._settled()
        return durable is not None and durable.position.iter == self._run.position.iter

    def _settled(self) -> _Save | None:
        self._finish()
        return self._run.ranks.share(self._durable)

    def _begin(self, moment: _Save, snapshot: Callable[[Checkpoint], Checkpoint]) -> None:
        run = self._run
        run.enter_phase('saving')
        self._finish()
        started = time.monotonic()
        self._begun = moment
        live = self._collector.collect(moment.ended)

        def write(checkpoint: Checkpoint) -> tuple[Path, float]:
            path = self._store.save(self._collector.finish(checkpoint), moment.position)
            return path, time.monotonic() - started

        if live is not None:
            self._write = self._writer.submit(write, snapshot(live))

    def _finish(self, insist: bool = False) -> None:
        """Wait for the write under way, and report on it, in the training thread."""
        if self._write is None or self._begun is None:
            return
        error, write, self._write = self._write.exception(), self._write, None
        if error is None:
            self._durable, (self.latest, seconds) = self._begun, write.result()
            self._run.say(f'Saved {self.latest} in {seconds:.2f}s.')
            self._saved(self.latest, seconds, None)
            self._run.emit('on_saved')
            return
        message = f'The checkpoint at {self._begun.position} was not saved: {error}'
        self._run.logger.error('%s. %s.', message, f'The run would resume from {self.latest}'
                               if self.latest else 'The run has no checkpoint of ours yet')
        self._saved(None, 0, message)
        if insist and (self._begun.ended or not isinstance(error, NonFiniteError)):
            raise error

    def poll(self) -> None:
        if self._write is not None and self._write.done():
            self._finish()

    def close(self) -> None:
        with self._writer:
            self._finish()
