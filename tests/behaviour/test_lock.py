"""Another node is played by a process that gives another boot id. There is no NFS server here:
a frozen process keeps its lock and falls silent, as a dead node's does."""
import errno
import os
import signal

import pytest

from harness import Job
from harness.jobs import wait_for
from mm_trainhooks.checkpoints import lock, store
from mm_trainhooks.cli.work_dir import read_status
from mm_trainhooks.resume.locks import Locks


def on_another_node():
    lock._machine, lock.BEAT_SECONDS = lambda: 'another boot id', 0.05


@pytest.fixture
def waiting(tmp_path):
    """Starts a job that stands at iteration 15 until the file `go` is there."""
    job, launches = Job(tmp_path), []

    def wait(runner):
        wait_for((tmp_path / 'go').exists, 120)
        wait_for(lambda: runner.call_hook.__self__.shared(Locks).held[0].lost)

    def start(before, ready=lambda: job.checkpoints, **options):
        vars(job.options).update(options)
        launches.append(job.start(at={15: wait}, before=before))
        wait_for(lambda: len(job.steps) == 15 and ready())
        return job, launches[0]

    yield start
    if launches[0].codes is None:
        os.kill(launches[0].pids[0], signal.SIGKILL)
        launches[0].wait(None)


def freeze_and_age(job, launch):
    os.kill(launch.pids[0], signal.SIGSTOP)
    os.waitid(os.P_PID, launch.pids[0], os.WSTOPPED)
    os.utime(job.work_dir / lock.LOCK_NAME, (1e9, 1e9))


def impatient(**more):
    return lambda: vars(lock).update(_PATIENCE_SECONDS=0, **more)


def test_a_silent_nodes_lock_is_broken_and_that_job_writes_no_more(waiting):
    job, first = waiting(on_another_node)
    assert lock.is_locked(job.work_dir)
    freeze_and_age(job, first)
    assert not lock.is_locked(job.work_dir)
    log = job.launch().log
    assert f'{job.work_dir / lock.LOCK_NAME} is locked by process {first.pids[0]}' in log
    job.assert_same_as_uninterrupted(repeats=True)

    files = {path: path.read_bytes() for path in (*job.checkpoints, job.work_dir / 'status.json')}
    (job.folder / 'go').touch()
    os.kill(first.pids[0], signal.SIGCONT)
    assert 'Another job has taken over' in first.wait(1).log
    assert {path: path.read_bytes() for path in files} == files
    assert read_status(job.work_dir)['state'] == 'finished'


@pytest.mark.parametrize('written', [False, True])
def test_a_save_that_was_under_way_spoils_nothing_of_the_job_that_took_over(waiting, tmp_path,
                                                                            written):
    def with_a_save_that_stalls():
        on_another_node()
        write = store.Owner.write

        def stalling(owner, checkpoint, path):
            if written:
                write(owner, checkpoint, path)
            (tmp_path / 'stalls').touch()
            wait_for((tmp_path / 'go').exists, 120)
            if not written:
                write(owner, checkpoint, path)

        store.Owner.write = stalling

    def files():
        return {path.name: path.read_bytes()
                for path in (*job.work_dir.glob('*.pth'), *job.work_dir.glob('last_checkpoint'))}

    job, first = waiting(with_a_save_that_stalls, (tmp_path / 'stalls').exists, validate=False,
                         stock_checkpoints=None, hooks=[dict(type='AutoResumeHook', save_every=10)])
    freeze_and_age(job, first)
    job.launch()
    before = files()
    (tmp_path / 'go').touch()
    os.kill(first.pids[0], signal.SIGCONT)
    assert 'Another job has taken over' in first.wait(1).log
    assert files() == before


@pytest.mark.long
def test_a_relaunch_waits_out_a_node_that_has_only_just_died(waiting):
    job, first = waiting(on_another_node)
    freeze_and_age(job, first)

    # The file server's clock counts, so an hour's lead of this node's makes no difference.
    def start_just_after():
        real, claim = lock.time.time, lock.check_folder
        lock.time.time = lambda: real() + 3600
        lock.check_folder = lambda folder: (os.utime(folder / lock.LOCK_NAME), claim(folder))[1]
        impatient(SILENT_SECONDS=1)()

    log = job.launch(before=start_just_after).log
    assert log.index('Waiting up to 1 s') < log.index('the lock is broken')


def test_a_live_job_on_another_node_keeps_its_lock(waiting):
    job, _ = waiting(on_another_node)
    log = job.launch(before=impatient(), expect=1).log
    assert f'If that job is gone, delete {job.work_dir / lock.LOCK_NAME}' in log
    assert job.status['state'] == 'running'


def test_on_the_same_machine_the_kernel_is_believed(waiting):
    job, first = waiting(None)
    freeze_and_age(job, first)
    assert 'is in use by process' in job.launch(before=impatient(), expect=1).log


@pytest.mark.parametrize('hook', ['AutoResumeHook', 'CheckpointSaver'])
def test_a_folder_that_cannot_rename_is_refused_before_training(tmp_path, hook):
    def as_on_an_object_store():
        def refuse(*args):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        os.replace = refuse

    job = Job(tmp_path, hooks=[dict(type=hook)])
    log = job.launch(before=as_on_an_object_store, expect=1).log
    assert f'Files cannot be renamed in {job.work_dir}' in log
    assert not job.steps and not list(job.work_dir.glob('.mm_trainhooks*'))
