"""Seeds each stage of training from its position."""
from __future__ import annotations

from ..base import devices
from ..data import owned_generators
from ..data.datasets import forget_object_cursors
from ..data.seeding import Seeds, reseed
from ..run.events import Listener, Step
from ..run.protocol import Run


class Reseeder(Listener):
    def __init__(self, run: Run, seeds: Seeds) -> None:
        self._seeds = seeds
        self._device = run.device

    def _seed(self, purpose: str, count: int) -> None:
        reseed(self._seeds.stage(purpose, count), self._device)

    def on_start(self, run: Run) -> None:
        run.not_exact(*devices.inexact_reasons(self._device))

    def on_ready(self, run: Run) -> None:
        loaders = (run.loader, *run.val_loaders)
        owned_generators.load_in_this_process(
            loader.dataset for loader in loaders if getattr(loader, 'num_workers', None) == 0)

    def on_close(self, run: Run) -> None:
        owned_generators.load_in_this_process(())

    def on_epoch_begin(self, run: Run) -> None:
        self._seed('epoch_begin', run.position.epoch if run.by_epoch else 0)

    def on_epoch_ready(self, run: Run) -> None:
        # Only now, since a hook may just have switched the pipeline.
        forget_object_cursors(run.loader.dataset, run.patches)
        self.on_ready(run)

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._seed('step', step.position.iter)

    def on_epoch_end(self, run: Run) -> None:
        self._seed('epoch_end', run.position.iter)

    def on_validation_begin(self, run: Run) -> None:
        self._seed('validation', run.position.iter)

    def on_end(self, run: Run) -> None:
        self._seed('end', run.position.iter)
