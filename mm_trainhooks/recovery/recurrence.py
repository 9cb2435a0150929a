"""Says so when a launch fails just as the one before it did."""
from __future__ import annotations

from typing import Any

from ..base.text import describe_error
from ..run.events import Listener
from ..run.protocol import Run
from ..stopping import status
from ..stopping.failures import is_lost_peer
from .advice import on_short_batch
from .blame import arose_in_step
from .ledger import gist
from .recoverer import Recoverer


class Recurrence(Listener):
    def __init__(self, run: Run) -> None:
        self._before: dict[str, Any] = {}

    def on_prepare(self, run: Run) -> None:
        def read() -> dict[str, Any]:
            fields = status.read(run.work_dir)
            return {**fields, **status.first_failure(run.work_dir, fields.get('launch_id', ''))}

        self._before = run.ranks.decide(read)

    def on_error(self, run: Run, error: BaseException) -> None:
        if (not isinstance(error, Exception) or run.find(Recoverer) is not None
                or is_lost_peer(run, error)):
            return
        before = self._before
        advice = on_short_batch(run, run.step.indices or ()) if (
            run.step and arose_in_step(run, error)) else ''
        if advice:
            run.logger.error(advice)
        elif ((run.step is not None or run.phase == 'validation')
                and (before.get('state'), before.get('iter')) == ('failed', run.position.iter)
                and gist(before.get('reason') or '').startswith(gist(describe_error(error)))):
            run.logger.error(
                f'The launch before this one failed in the same way, after {run.position}. A '
                'resume repeats the samples and the random numbers, so the next launch will too. '
                "Fix the cause, or add dict(type='mm_trainhooks.RecoveryHook') to custom_hooks, "
                'which gets past a bad sample, a failing step and a failing metric.')
