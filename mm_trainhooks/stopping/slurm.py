"""Slurm, through `scontrol`."""
from __future__ import annotations

import functools
import math
import os
import re
import shutil
import signal
import subprocess
import time
from typing import Sequence

from ..base.process import STOP_SIGNALS
from . import sessions
from .clusters import Cluster, RequeueError, UnreachableError

_TIMEOUT_SECONDS = 20
_GLANCE_SECONDS = 4  # for a question that is asked when little time is left
_PAUSES_SECONDS = (0.5, 2)  # between attempts to requeue
_FIELD = re.compile(r'(?:^|\s)(JobState|Reason|Requeue|Restarts|BatchFlag|EndTime|TimeLimit)=(\S*)')


def _scontrol(*words: str, timeout: float = _TIMEOUT_SECONDS) -> str:
    # Slurm signals every process of a job, often twice. A child inherits blocked signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        done = subprocess.run(['scontrol', *words], capture_output=True, text=True,
                              errors='replace', stdin=subprocess.DEVNULL, timeout=timeout,
                              env={**os.environ, 'SLURM_TIME_FORMAT': '%s'})
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnreachableError(f'scontrol could not be run: {error}') from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise UnreachableError(f'scontrol {" ".join(words)} failed: {done.stderr.strip()}')
    return done.stdout


def exporting(names: Sequence[str], words: Sequence[str], env: dict[str, str]
              ) -> tuple[list[str], dict[str, str]]:
    """Amends a command and its environment, so that `srun` passes on the variables `names`.

    `sbatch --export=NONE` tells the job's `srun` to pass on nothing, through SLURM_EXPORT_ENV.
    """
    def amended(value: str) -> str:
        given = [] if value.upper() in ('NONE', 'NIL') else value.split(',')
        return value if 'ALL' in map(str.upper, given) else ','.join([*given, *names])

    words = list(words)
    for index in range(1, len(words) if os.path.basename(words[0]) == 'srun' else 0):
        word = words[index]
        if words[index - 1] == '--export':
            words[index] = amended(word)
        elif word.startswith('--export='):
            words[index] = f'--export={amended(word.partition("=")[2])}'
        elif shutil.which(word):  # the rest belongs to this program
            break
    return words, {**env, **{name: amended(env[name]) for name in (
        'SLURM_EXPORT_ENV', 'SRUN_EXPORT_ENV') if env.get(name)}}


def _check_job(job: dict[str, str]) -> None:
    if job.get('BatchFlag') == '0':
        raise RequeueError('only jobs submitted with sbatch can be requeued')
    if job.get('Requeue') == '0':
        raise RequeueError('the job was submitted with --no-requeue')


class Slurm(Cluster):
    def __init__(self, job: str) -> None:
        self._job = job
        self.name = f'Slurm job {job}'
        self._restarts = int(os.environ.get('SLURM_RESTART_COUNT') or 0)
        self._pid = os.getpid()
        self._shown: dict[str, str] = {}

    @classmethod
    def detect(cls) -> Slurm | None:
        env = os.environ
        if 'SLURM_ARRAY_JOB_ID' in env and 'SLURM_ARRAY_TASK_ID' in env:
            # The last task's own id is also the array's, and would restart every task.
            return cls(f'{env["SLURM_ARRAY_JOB_ID"]}_{env["SLURM_ARRAY_TASK_ID"]}')
        return cls(env['SLURM_JOB_ID']) if env.get('SLURM_JOB_ID') else None

    def _show(self, timeout: float = _TIMEOUT_SECONDS) -> dict[str, str]:
        text = _scontrol('show', 'job', self._job, timeout=timeout)
        # Reversed, so that the first of each wins: a job's comment or command comes later.
        self._shown = dict(reversed(_FIELD.findall(text)))
        return self._shown

    def end_time(self) -> float | None:
        try:
            job = self._show(_GLANCE_SECONDS if self._shown else _TIMEOUT_SECONDS)
        except UnreachableError:
            # Slurm 23.02 and later set this, and don't change it when the job is extended.
            job = {} if self._shown else {'EndTime': os.environ.get('SLURM_JOB_END_TIME', '')}
        if job.get('TimeLimit') == 'UNLIMITED':
            return math.inf
        return float(job['EndTime']) if job.get('EndTime', '').isdigit() else None

    @functools.cached_property
    def _session(self) -> str | None:
        """Kept from the start, since the shell may be closed while the trainer lives on."""
        return sessions.started_from(self._pid, f'SLURM_JOB_ID={os.environ.get("SLURM_JOB_ID")}')

    def _check_place(self) -> None:
        if self._session:
            raise RequeueError(f'the trainer was started from {self._session} inside the job, '
                               'and a requeue would end that session')
        if not shutil.which('scontrol'):
            raise UnreachableError('there is no scontrol here, as in most containers')

    def check(self) -> None:
        self._check_place()
        _check_job(self._shown or self._show())

    def _requeued(self, job: dict[str, str]) -> bool:
        return int(job.get('Restarts') or 0) > self._restarts

    def requeue(self, checkpoint: str | None) -> None:
        self._check_place()
        for pause in _PAUSES_SECONDS:
            try:
                return self._requeue_once()
            except UnreachableError:  # the controller is busiest when many jobs end at once
                time.sleep(pause)
        return self._requeue_once()

    def _requeue_once(self) -> None:
        job = self._show()
        if self._requeued(job):
            return  # by a preemption, by hand, or by an attempt whose answer was lost
        _check_job(job)
        # A plain requeue revives a job that its owner cancelled. "Incomplete" doesn't, but it
        # also leaves out a job that timed out, and it succeeds whether or not it did anything.
        timed_out = job.get('Reason') == 'TimeLimit' or job.get('JobState') == 'TIMEOUT'
        _scontrol('requeue', *([] if timed_out else ['Incomplete']), self._job)
        if not self._requeued(self._show()):
            raise RequeueError('the job was cancelled')
