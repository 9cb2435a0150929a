"""Seeds each stage of training from its position."""
from __future__ import annotations

from ..base.devices import on_accelerator
from ..base.patching import Patches
from ..data.datasets import forget_object_cursors
from ..data.seeding import reseed
from ..run.events import Listener, Step
from ..run.protocol import Run


class Reseeder(Listener):
    def __init__(self, run: Run) -> None:
        self._patches = Patches()
        self._cuda = on_accelerator(run.device)

    def _seed(self, run: Run, purpose: str, count: int) -> None:
        assert run.batches.seeds is not None
        reseed(run.batches.seeds.stage(purpose, count), self._cuda)

    def on_epoch_begin(self, run: Run) -> None:
        self._seed(run, 'epoch_begin', run.position.epoch if run.by_epoch else 0)

    def on_epoch_ready(self, run: Run) -> None:
        # Only now, since a hook may just have switched the pipeline.
        forget_object_cursors(run.loader.dataset, self._patches)

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._seed(run, 'step', step.position.iter)

    def on_epoch_end(self, run: Run) -> None:
        self._seed(run, 'epoch_end', run.position.iter)

    def on_validation_begin(self, run: Run) -> None:
        self._seed(run, 'validation', run.position.iter)

    def on_end(self, run: Run) -> None:
        self._seed(run, 'end', run.position.iter)

    def on_close(self, run: Run) -> None:
        self._patches.undo()
