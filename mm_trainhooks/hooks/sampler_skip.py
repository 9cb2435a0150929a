from __future__ import annotations

import os

from ..base import arguments
from ..resume.resumer import Resumer
from ..resume.settings import Settings
from ..run.events import Listener
from ..run.protocol import Run


class SamplerSkipIterationHook(Listener):
    """Makes the stack's own ``--resume`` go on at the right batch, loading no skipped sample.

    Args:
        out_dir: Another folder in which ``--resume`` without a path looks for checkpoints.
    """

    def __init__(self, out_dir: str | os.PathLike[str] | None = None) -> None:
        self.out_dir = None if out_dir is None else arguments.local_folder('out_dir', out_dir)

    def on_setup(self, run: Run) -> None:
        settings = run.shared(Settings)
        if self.out_dir is not None and settings.folder == run.work_dir:
            settings.folder = self.out_dir
        run.shared(Resumer)
