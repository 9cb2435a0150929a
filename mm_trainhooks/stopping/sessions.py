"""Tells a batch job from one that a person works in, such as Jupyter or tmux under sbatch."""
from __future__ import annotations

import signal

from ..base.process import Process, ancestry, processes

# What a shell ignores when, and only when, it does job control for someone at its prompt.
_JOB_CONTROL = (signal.SIGTSTP, signal.SIGTTOU)


def _kind(process: Process) -> str | None:
    if process.has_terminal and all(map(process.ignores, _JOB_CONTROL)):
        return 'an interactive shell'
    return 'a notebook' if 'ipykernel_launcher' in process.strings('cmdline') else None


def started_from(pid: int, mark: str) -> str | None:
    """The kind of session that the process was started from, if any.

    Only a session with `mark` in its environment counts: it then lives inside the job.
    """
    # srun's tasks are not its descendants.
    for start in [pid, *(each.pid for each in processes().values()
                         if each.name == 'srun' and mark in each.strings('environ'))]:
        for process in ancestry(start):
            kind = _kind(process)
            if kind and mark in process.strings('environ'):
                return kind
    return None
