"""Runs the user's `--on-exit` command. Nothing that it does changes the result of the job."""
from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time

from ..base.text import printable
from .attempt import Signals, say

TIMEOUT_SECONDS = 60.0
_LONGEST_REASON = 2000  # the kernel limits the size of a variable


def run(command: str, state: str, reason: str, work_dir: str, signals: Signals) -> None:
    """The reason may quote a file name or an error, so it never becomes part of the command."""
    env = {**os.environ, 'MM_TRAINHOOKS_STATE': state, 'MM_TRAINHOOKS_WORK_DIR': work_dir,
           'MM_TRAINHOOKS_REASON': printable(' '.join(reason.split()))[:_LONGEST_REASON]}
    try:
        shell = subprocess.Popen(
            command, shell=True, env=env, stdin=subprocess.DEVNULL, start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()))
    except (OSError, ValueError) as error:
        say(f'the --on-exit command could not be started: {error}')
        return
    why = _wait(shell, signals)
    if why:
        with contextlib.suppress(OSError):
            os.killpg(shell.pid, signal.SIGKILL)
        say(f'the --on-exit command was killed {why}.')
    elif shell.returncode:
        say(f'the --on-exit command exited with {shell.returncode}.')


def _wait(shell: subprocess.Popen[bytes], signals: Signals) -> str | None:
    """Returns why the command has to be killed, or None once it has ended."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while shell.poll() is None:
        left = deadline - time.monotonic()
        if left <= 0:
            return f'after {TIMEOUT_SECONDS:g} s'
        # Any other signal may come from a requeue, which is no reason to drop the message.
        if (signals.wait(min(left, 1)) or (None,))[0] == signal.SIGINT:
            return 'by Ctrl-C'
    return None
