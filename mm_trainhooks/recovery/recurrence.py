"""Says so when a launch fails just as the one before it did."""
from __future__ import annotations

import re
from typing import Any

from ..run.events import Listener
from ..run.protocol import Run
from ..stopping import status
from .blame import is_machine_fault
from .recoverer import Recoverer


def _gist(reason: str) -> str:
    """Without numbers, since a message may hold an address, a size or a time."""
    return re.sub(r'0x[0-9a-f]+|\d[\d.]*', '#', reason)[:60]


class Recurrence(Listener):
    def __init__(self, run: Run) -> None:
        self._before: dict[str, Any] = {}

    def on_prepare(self, run: Run) -> None:
        def read() -> dict[str, Any]:
            fields = status.read(run.work_dir)
            return {**fields, **status.first_failure(run.work_dir, fields.get('launch_id', ''))}

        self._before = run.ranks.decide(read)

    def on_error(self, run: Run, error: BaseException) -> None:
        before = self._before
        if (isinstance(error, Exception) and run.find(Recoverer) is None
                and (run.step is not None or run.phase == 'validation')
                and (run.phase == 'data' or not is_machine_fault(error))
                and (before.get('state'), before.get('iter')) == ('failed', run.position.iter)
                and _gist(before.get('reason') or '').startswith(
                    _gist(f'{type(error).__name__}: {error}'))):
            run.logger.error(
                f'The launch before this one failed in the same way, after {run.position}. A '
                'resume repeats the samples and the random numbers, so the next launch will too. '
                "Mend the cause, or add dict(type='mm_trainhooks.RecoveryHook') to custom_hooks, "
                'which gets past a bad sample, a failing step and a failing metric.')
