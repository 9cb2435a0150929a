"""Has a launch that noted an incident followed by another."""
from __future__ import annotations

import os
from typing import Any

from ..resume.settings import Settings
from ..run.protocol import Run
from ..stopping.supervisor import Supervisor
from .blame import tell


def _starter() -> str | None:
    env = os.environ
    if int(env.get('TORCHELASTIC_RESTART_COUNT', 0)) < int(env.get('TORCHELASTIC_MAX_RESTARTS', 0)):
        return 'torchrun'
    return '`mm-trainhooks run`' if env.get('MM_TRAINHOOKS_RUN') else None


def arrange(run: Run, reason: str) -> dict[str, Any]:
    """One rank calls, once its notes are written. Returns the fields for `status.json`."""
    fields = {'state': 'suspended', 'reason': reason, 'relaunch': True}
    starter, supervisor = _starter(), run.shared(Supervisor)
    if starter is None:
        latest = supervisor.saver.latest
        # No count of launches without progress: the callers bound these.
        fields.update(supervisor.link.requeue(None if latest is None else str(latest), 0))
    tell(run, f'RecoveryHook ends this launch: {reason.rstrip(".")}. ' + (
        f'{starter} starts the next.' if starter else
        'The requeued job goes on.' if fields.get('requeued') else
        'Run the same command to go on.'))
    return fields


def exit_code(run: Run, fields: dict[str, Any]) -> int:
    code = run.shared(Settings).exit_code
    # A starter takes 0 for the end of the run.
    return 0 if fields.get('requeued') else code or int(_starter() is not None)
