"""A real one-node Slurm on loopback. Needs root, and the packages that local-slurm names."""
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import Job, manual, toy
from harness.actions import dawdle
from harness.jobs import free_port, wait_for
from mm_trainhooks.checkpoints import reading
from mm_trainhooks.stopping import status

pytestmark = pytest.mark.xdist_group('slurm')

# The toy has no Slurm launcher, so its tasks take their places from Slurm in this way.
AS_RANK = 'RANK=$SLURM_PROCID MASTER_ADDR=$SLURM_LAUNCH_NODE_IPADDR'


class Slurm:
    def __init__(self, folder):
        self.env = {**os.environ, 'SLURM_CONF': f'{folder}/slurm.conf', 'PYTHON': sys.executable}
        self.env.pop('MASTER_ADDR', None)

    def __call__(self, *words, **env):
        return subprocess.run(list(map(str, words)), env={**self.env, **env}, check=True, text=True,
                              stdout=subprocess.PIPE, timeout=300).stdout.strip()

    def submit(self, job, *flags, tasks=1, slow=range(37), command=None):
        """Steps take 0.25 s, so that there is time to interfere."""
        command = command or shlex.join(
            [sys.executable, *job.command(at=dict.fromkeys(slow, dawdle))])
        return self('sbatch', '--parsable', '--requeue', '--open-mode=append', f'--ntasks={tasks}',
                    f'--output={job.folder}/slurm.log', *flags, '--wrap',
                    f'srun bash -c {shlex.quote(f"{AS_RANK} exec {command}")}',
                    MASTER_PORT=str(free_port()))

    def show(self, job_id):
        return dict(word.split('=', 1) for word in self('scontrol', 'show', 'job', job_id).split()
                    if '=' in word)

    def wait(self, job_id, seconds=400):
        """Until the job is over for good.

        A requeued one must wait its turn: Slurm fails a job that restarts within the same second.
        """
        def over():
            dawdle(None)
            return self.show(job_id)['JobState'] in ('COMPLETED', 'CANCELLED', 'FAILED', 'TIMEOUT')

        wait_for(over, seconds, f'job {job_id}')
        return self.show(job_id)


@pytest.fixture(scope='module')
def slurm():
    script = Path(__file__).with_name('local-slurm')
    with tempfile.TemporaryDirectory(prefix='slurm') as folder:  # short, for its sockets
        subprocess.run([script, 'start', folder], check=True, stdout=subprocess.DEVNULL)
        try:
            yield Slurm(folder)
        finally:
            subprocess.run([script, 'stop', folder], check=True)


def log_of(job):
    return (job.folder / 'slurm.log').read_text()


def training(job, steps=3):
    wait_for(lambda: len(job.steps) >= steps, 200, 'training to begin')


def assert_finished_after_a_restart(slurm, job, job_id):
    shown = slurm.wait(job_id)
    assert (shown['JobState'], job.status['state']) == ('COMPLETED', 'finished'), log_of(job)
    assert int(shown['Restarts']) >= 1
    job.assert_same_as_uninterrupted()


def test_warning_signal_with_two_ranks_and_workers(slurm, tmp_path):
    job = Job(tmp_path, ranks=2, samples=96, workers=1)
    job_id = slurm.submit(job, tasks=2)
    training(job)
    slurm('scancel', '--signal=USR1', job_id)  # delivered as --signal=USR1@N is
    assert_finished_after_a_restart(slurm, job, job_id)
    assert 'SIGUSR1' in log_of(job)


def test_preemption_by_a_higher_partition(slurm, tmp_path):
    job = Job(tmp_path, workers=1)
    job_id = slurm.submit(job, '--partition=low')
    training(job)
    slurm('sbatch', '--partition=high', '--cpus-per-task=2', '--output=/dev/null', '--wrap=true')
    assert_finished_after_a_restart(slurm, job, job_id)
    assert 'SIGTERM' in log_of(job)


def test_time_limit_without_a_signal_flag(slurm, tmp_path):
    job = Job(tmp_path, epochs=18)
    job_id = slurm.submit(job, '--time=1', slow=range(217))
    assert_finished_after_a_restart(slurm, job, job_id)
    assert f'the time limit of Slurm job {job_id} is nearly up' in log_of(job)
    assert 'DUE TO TIME LIMIT' not in log_of(job)


def test_a_time_limit_that_strikes_unannounced(slurm, tmp_path):
    job = Job(tmp_path, epochs=40, validate=False, stock_checkpoints=None)
    job_id = slurm.submit(job, '--time=30', slow=range(481))
    training(job)
    slurm('scontrol', 'update', f'jobid={job_id}', 'EndTime=now+2')
    wait_for(lambda: job.status['state'] == 'suspended' and 'requeued' in job.status, 120)
    assert 'DUE TO TIME LIMIT' in log_of(job)
    assert job.status['requeued'], log_of(job)
    assert slurm.show(job_id)['Restarts'] == '1'
    slurm('scancel', job_id)


def test_scancel_stays_cancelled_with_a_checkpoint(slurm, tmp_path):
    job = Job(tmp_path)
    job_id = slurm.submit(job)
    training(job)
    slurm('scancel', job_id)
    shown = slurm.wait(job_id)
    assert (shown['JobState'], shown['Restarts']) == ('CANCELLED', '0')
    assert 'is not requeued: the job was cancelled' in log_of(job)
    assert reading.read_meta(job.checkpoints[-1])['iter'] == len(job.steps) < 36


def test_a_failed_requeue_says_why_and_gives_the_exit_code(slurm, tmp_path):
    job = Job(tmp_path)
    job_id = slurm.submit(job, '--no-requeue')
    training(job)
    slurm('scancel', '--signal=USR1', job_id)
    assert slurm.wait(job_id)['ExitCode'] == '75:0'
    assert 'submitted with --no-requeue' in log_of(job)


def test_an_array_restarts_one_task_only(slurm, tmp_path):
    jobs = [Job(tmp_path / str(task)) for task in range(2)]
    commands = [shlex.join(job.command(at=dict.fromkeys(range(37), dawdle))) for job in jobs]
    script = tmp_path / 'task.sh'
    script.write_text(f'case $SLURM_ARRAY_TASK_ID in\n0) set -- {commands[0]};;\n'
                      f'1) set -- {commands[1]};;\nesac\nexec "$PYTHON" "$@"\n')
    array = slurm.submit(jobs[1], '--array=0-1', command=f'bash {shlex.quote(str(script))}')
    training(jobs[1])
    slurm('scancel', '--signal=USR1', f'{array}_1')  # the task whose own id is the array's
    assert_finished_after_a_restart(slurm, jobs[1], f'{array}_1')
    assert slurm.wait(f'{array}_0')['Restarts'] == '0'
    assert (jobs[0].status['state'], jobs[0].status['launches']) == ('finished', 1)


def test_the_sbatch_template_and_slurm_train_sh(slurm, tmp_path, monkeypatch):
    def weights(name):
        final = reading.read(tmp_path / name / 'latest_iter.pth', {})
        return toy.digest(final['state_dict'].values())

    monkeypatch.chdir(tmp_path)
    command, = (block for block in manual.blocks(manual.ROOT / 'docs/clusters.md', 'bash')
                if block.startswith('sbatch '))
    # As in a container, the tasks have no scontrol. The name of their node resolves to nothing.
    contained = tmp_path / 'contained'
    contained.write_text(f'#!/bin/sh\nPATH=/nowhere exec {shlex.quote(sys.executable)} "$@"\n')
    contained.chmod(0o755)
    shorter = '--cfg-options', 'train_cfg.max_epochs=4'
    job_id = slurm('bash', '-c', ' '.join(['sbatch --cpus-per-task=2', *command.split()[1:],
                                           *shorter]),
                   **manual.as_checkout(tmp_path), PYTHON=str(contained),
                   HOST_PYTHON=sys.executable, XDG_STATE_HOME=str(tmp_path),
                   SBATCH_EXPORT='PYTHON,HOST_PYTHON,PYTHONPATH,PATH,CUDA_VISIBLE_DEVICES,'
                                 'XDG_STATE_HOME,OMP_NUM_THREADS,GLOO_SOCKET_IFNAME').split()[-1]
    work_dir = tmp_path / 'work_dirs/on_slurm'
    wait_for(lambda: status.read(work_dir).get('checkpoint'), 200, 'a checkpoint')
    assert ' CPUs=4 ' in slurm('scontrol', 'show', 'step', f'{job_id}.0')
    slurm('scancel', '--signal=USR1', job_id)
    shown = slurm.wait(job_id)
    assert (shown['JobState'], shown['Restarts']) == ('COMPLETED', '1')

    slurm('tools/slurm_train.sh', 'named', 'a name', 'configs/digits.py', 'by hand', *shorter,
          GPUS='2', GPUS_PER_NODE='0', CPUS_PER_TASK='1', CUDA_VISIBLE_DEVICES='',
          MASTER_PORT=str(free_port()))
    assert weights(work_dir) == weights('by hand')


@pytest.mark.parametrize('launcher', ['', 'srun'])
def test_a_trainer_killed_in_an_interactive_session_does_not_requeue_it(slurm, tmp_path, launcher):
    job = Job(tmp_path)
    command = shlex.join([sys.executable, *job.command(at={3: 'SIGTERM'})])
    (tmp_path / 'typed').write_text(f'{launcher} {command} < /dev/null; exit\n')
    session = 'import pty; pty.spawn(["bash", "--norc", "-i"])'
    job_id = slurm('sbatch', '--parsable', '--requeue', f'--output={tmp_path}/slurm.log',
                   f'--input={tmp_path}/typed', '--wrap',
                   shlex.join([sys.executable, '-c', session]), HISTFILE='')
    assert slurm.wait(job_id)['Restarts'] == '0'
    assert 'will not be requeued from here: the trainer was started from an inter' in log_of(job)
    assert (job.status['state'], job.status['wants_requeue']) == ('suspended', False)


def test_run_restarts_a_killed_rank_in_its_job_and_requeues_for_a_container(slurm, tmp_path):
    """The tasks have no scontrol, the script has no hook, and srun is told to export little."""
    job = Job(tmp_path, hooks=[], ranks=2, samples=96)
    command = shlex.join([sys.executable, *job.command(at=dict.fromkeys(range(37), dawdle))])
    job_id = slurm('sbatch', '--parsable', '--requeue', '--open-mode=append', '--ntasks=2',
                   f'--output={tmp_path}/slurm.log', f'--chdir={tmp_path}', '--wrap', shlex.join([
                       'exec', sys.executable, '-m', 'mm_trainhooks', 'run', '--', 'srun', '-K1',
                       '--export=MASTER_PORT,OMP_NUM_THREADS,GLOO_SOCKET_IFNAME',
                       '/bin/bash', '-c', f'PATH=/nowhere {AS_RANK} exec {command}']),
                   MASTER_PORT=str(free_port()), XDG_STATE_HOME=str(tmp_path))
    training(job, 15)
    os.kill(job.status['pid'], signal.SIGKILL)
    wait_for(lambda: job.status['launches'] == 2, 300, 'a restart')
    training(job, len(job.steps) + 1)
    assert slurm.show(job_id)['Restarts'] == '0'
    slurm('scancel', '--signal=USR1', job_id)
    shown = slurm.wait(job_id)
    assert (shown['JobState'], shown['Restarts']) == ('COMPLETED', '1'), log_of(job)
    assert f'mm-trainhooks run: Slurm job {job_id} is requeued' in log_of(job)
    job.assert_same_as_uninterrupted(repeats=True, hooks=[dict(type='AutoResumeHook')])


def test_run_on_a_vendored_mmcv_stays_cancelled_and_then_goes_on(slurm, tmp_path):
    def submit(work_dir):
        return slurm('sbatch', '--parsable', '--requeue', '--open-mode=append', '--export=NONE',
                     f'--output={tmp_path}/slurm.log', f'--chdir={tmp_path}', '--wrap', shlex.join([
                         'exec', 'env', f'PYTHONPATH={manual.ROOT}', f'XDG_STATE_HOME={tmp_path}',
                         sys.executable, '-m', 'mm_trainhooks', 'run', '--', 'srun',
                         sys.executable, str(manual.ROOT / 'tests/harness/vendored/train.py'),
                         'config.py', '--work-dir', work_dir]))

    (tmp_path / 'config.py').write_text('epochs = 3')
    (tmp_path / 'cue_17').write_text('wait')
    job_id = submit('work')
    wait_for(lambda: not (tmp_path / 'cue_17').exists(), 300, 'iteration 17')
    slurm('scancel', job_id)
    assert slurm.wait(job_id)['JobState'] == 'CANCELLED'
    fields = status.read(tmp_path / 'work')
    assert (fields['state'], fields['iter'], fields['launches']) == ('suspended', 17, 1)
    for name in ('work', 'straight'):
        assert slurm.wait(submit(name))['JobState'] == 'COMPLETED'
    assert len({path.read_text() for path in (tmp_path / 'work/weights.txt',
                                              tmp_path / 'straight/weights.txt')}) == 1
