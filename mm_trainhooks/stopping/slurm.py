"""Slurm, through `scontrol`."""
from __future__ import annotations

import os
import re
import signal
import subprocess

from ..base.process import STOP_SIGNALS
from .clusters import Cluster, RequeueError

_TIMEOUT_SECONDS = 20
_FIELD = re.compile(r'(?:^|\s)(JobState|Reason|Requeue|Restarts|BatchFlag|EndTime|TimeLimit)=(\S*)')


def _scontrol(*words: str) -> str:
    # Slurm signals every process of a job, often twice. A child inherits blocked signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        done = subprocess.run(['scontrol', *words], capture_output=True, text=True,
                              errors='replace', stdin=subprocess.DEVNULL, timeout=_TIMEOUT_SECONDS,
                              env={**os.environ, 'SLURM_TIME_FORMAT': '%s'})
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RequeueError(f'scontrol could not be run: {error}') from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise RequeueError(f'scontrol {" ".join(words)} failed: {done.stderr.strip()}')
    return done.stdout


class Slurm(Cluster):
    def __init__(self, job: str) -> None:
        self._job = job
        self.name = f'Slurm job {job}'
        self._restarts = int(os.environ.get('SLURM_RESTART_COUNT') or 0)

    @classmethod
    def detect(cls) -> Slurm | None:
        env = os.environ
        if 'SLURM_ARRAY_JOB_ID' in env and 'SLURM_ARRAY_TASK_ID' in env:
            # The last task's own id is also the array's, and would restart every task.
            return cls(f'{env["SLURM_ARRAY_JOB_ID"]}_{env["SLURM_ARRAY_TASK_ID"]}')
        return cls(env['SLURM_JOB_ID']) if env.get('SLURM_JOB_ID') else None

    def _show(self) -> dict[str, str]:
        # Reversed, so that the first of each wins: a job's comment or command comes later.
        return dict(reversed(_FIELD.findall(_scontrol('show', 'job', self._job))))

    def end_time(self) -> float | None:
        try:
            job = self._show()
            end = '' if job.get('TimeLimit') == 'UNLIMITED' else job.get('EndTime', '')
        except RequeueError:
            end = os.environ.get('SLURM_JOB_END_TIME', '')  # Slurm 23.02 and later
        return float(end) if end.isdigit() else None

    def _requeued(self, job: dict[str, str]) -> bool:
        return int(job.get('Restarts') or 0) > self._restarts

    def requeue(self, checkpoint: str | None) -> None:
        job = self._show()
        if self._requeued(job):
            return  # by a preemption, or by hand
        if job.get('BatchFlag') == '0':
            raise RequeueError('only jobs submitted with sbatch can be requeued')
        if job.get('Requeue') == '0':
            raise RequeueError('the job was submitted with --no-requeue')
        # A plain requeue revives a job that its owner cancelled. "Incomplete" doesn't, but it
        # also leaves out a job that timed out, and it succeeds whether or not it did anything.
        timed_out = job.get('Reason') == 'TimeLimit' or job.get('JobState') == 'TIMEOUT'
        _scontrol('requeue', *([] if timed_out else ['Incomplete']), self._job)
        if not self._requeued(self._show()):
            raise RequeueError('the job was cancelled')
