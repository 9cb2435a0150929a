"""Tells a batch job from one that a person works in, such as Jupyter or tmux under sbatch."""
from __future__ import annotations

import signal

from ..base.process import Process, processes

# What a shell ignores when, and only when, it does job control for someone at its prompt.
_JOB_CONTROL = 1 << signal.SIGTSTP - 1 | 1 << signal.SIGTTOU - 1


def _kind(process: Process) -> str | None:
    if process.has_terminal and process.ignored_signals & _JOB_CONTROL == _JOB_CONTROL:
        return 'an interactive shell'
    return 'a notebook' if 'ipykernel_launcher' in process.strings('cmdline') else None


def started_from(pid: int, mark: str) -> str | None:
    """The kind of session that the process was started from, if any.

    Only a session with `mark` in its environment counts: it then lives inside the job.
    """
    table = processes()
    # srun's tasks are not its descendants.
    for start in [pid, *(each.pid for each in table.values()
                         if each.name == 'srun' and mark in each.strings('environ'))]:
        process = table.get(start)
        while process is not None:
            kind = _kind(process)
            if kind and mark in process.strings('environ'):
                return kind
            process = table.get(process.parent)
    return None
