"""An `scontrol` that fails on cue, or is missing. tests/stacks has the real one."""
import os
import pty
import shutil
import signal
import subprocess
import time

import pytest

from harness import Job
from harness.jobs import wait_for
from mm_trainhooks.base.process import descendants, processes
from mm_trainhooks.stopping import sessions, slurm

SCONTROL = '''#!/bin/sh
cd "${{0%/*}}"
read calls < calls; calls=$((calls + 1)); echo $calls > calls
case " {failing} " in *" $calls "*) echo 'Socket timed out on send/recv' >&2; exit 1;; esac
[ "$1" = requeue ] && echo 1 > restarts
read restarts < restarts
echo "JobState=RUNNING Requeue=1 Restarts=$restarts BatchFlag=1 TimeLimit=20 EndTime={end}"
'''


def with_scontrol(folder, failing=(), seconds=10 ** 6):
    """`failing` numbers the calls, from 1."""
    for name in ('calls', 'restarts'):
        (folder / name).write_text('0\n')
    (folder / 'scontrol').write_text(SCONTROL.format(
        failing=' '.join(map(str, failing)), end=int(time.time() + seconds)))
    (folder / 'scontrol').chmod(0o755)
    return {'SLURM_JOB_ID': '7', 'PATH': str(folder)}


def no_pauses():
    slurm._PAUSES_SECONDS = (0, 0)


@pytest.mark.parametrize('failing', [1, 2], ids=['at the start', 'near the end'])
def test_one_failed_call_does_not_lose_the_deadline(tmp_path, failing):
    def own_clock():  # each step takes 100 s
        real, real_monotonic = time.time, time.monotonic
        time.time = lambda: real() + 100 * len(job.steps)
        time.monotonic = lambda: real_monotonic() + 100 * len(job.steps)

    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', save_every=None)])
    job.launch(before=own_clock, env=with_scontrol(tmp_path, [failing], seconds=1000))
    assert (job.status['iter'], job.status['requeued']) == (8, True)
    assert job.status['reason'] == 'the time limit of Slurm job 7 is nearly up'


@pytest.mark.parametrize('failing', [[1], [2], [3], [1, 2]])
def test_a_failed_call_does_not_lose_the_requeue(tmp_path, monkeypatch, failing):
    for name, value in with_scontrol(tmp_path, failing).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(slurm, '_PAUSES_SECONDS', (0, 0))
    slurm.Slurm.detect().requeue(None)
    assert (tmp_path / 'restarts').read_text() == '1\n'


def test_an_scontrol_that_never_works_leaves_the_requeue_to_the_host(tmp_path):
    job = Job(tmp_path, env=with_scontrol(tmp_path, range(1, 20)), before=no_pauses)
    log = job.launch(at={3: 'SIGUSR1'}, expect=75).log
    assert 'will not be requeued from here: scontrol show job 7 failed: Socket timed out' in log
    assert (job.status['requeued'], job.status['wants_requeue']) == (False, True)


def test_without_scontrol_the_start_says_so_and_the_host_is_asked(tmp_path):
    job = Job(tmp_path, env={'SLURM_JOB_ID': '7', 'PATH': str(tmp_path)})
    log = job.launch(at={3: 'SIGUSR1'}, expect=75).log
    start = log[:log.index('Suspended at')]
    assert 'Slurm job 7 will not be requeued from here: there is no scontrol' in start
    assert 'tools/train.sbatch' in start and 'requeues through' not in start
    assert (job.status['requeued'], job.status['wants_requeue']) == (False, True)
    job.launch(at={6: 'SIGINT'}, expect=130)
    assert not job.status.get('wants_requeue')


@pytest.mark.parametrize('flags, job_id, kind', [
    (['-i'], '7', 'an interactive shell'),
    (['-i'], '', None),  # on a login node, outside the job
    (['-c', 'sleep 60; true'], '7', None),  # a script, even with a terminal
    (['-c', 'sleep 60; true', 'ipykernel_launcher'], '7', 'a notebook')])
def test_sessions_are_told_from_scripts(flags, job_id, kind):
    def sleepers():
        below = descendants(shell.pid)
        return [each.pid for each in processes().values()
                if each.pid in below and each.name == 'sleep']

    master, terminal = pty.openpty()
    shell = subprocess.Popen(
        [shutil.which('setsid'), '--ctty', 'bash', '--norc', *flags], stdin=terminal,
        stdout=terminal, stderr=terminal,
        env={'PATH': os.environ['PATH'], 'SLURM_JOB_ID': job_id, 'HISTFILE': ''})
    try:
        os.write(master, b'sleep 60\n')
        wait_for(sleepers)
        assert sessions.started_from(sleepers()[0], 'SLURM_JOB_ID=7') == kind
    finally:
        for pid in (*descendants(shell.pid), shell.pid):
            os.kill(pid, signal.SIGKILL)
        shell.wait()
        os.close(master)
        os.close(terminal)


@pytest.mark.long
@pytest.mark.parametrize('under_run', ['', 'yes'])
def test_a_hang_is_requeued_unless_the_run_command_restarts_it(tmp_path, under_run):
    job = Job(tmp_path, env={**with_scontrol(tmp_path), 'MM_TRAINHOOKS_RUN': under_run}, hooks=[
        dict(type='AutoResumeHook'), dict(type='HangWatchdogHook', timeout=1.5)])
    job.launch(at={3: lambda runner: time.sleep(60)}, expect=-9)
    assert (job.status['state'], job.status['requeued']) == ('failed', not under_run)
