import ctypes
import time

from harness import Job, toy
from harness.jobs import wait_for


def hooks(timeout='1.5s', **arguments):
    return [dict(type='HangWatchdogHook', timeout=timeout, **arguments),
            dict(type='AutoResumeHook')]


def stuck_in_c(*args):
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):  # a deadlock that no signal ends; PyDLL keeps the GIL
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def hang_in_the_next_forward(runner):
    toy.Net.forward = stuck_in_c


def report(job, name):
    return next(job.work_dir.glob(f'hang_*/{name}')).read_text()


def test_it_fires_while_the_gil_is_held_and_the_job_resumes(tmp_path):
    job = Job(tmp_path, hooks=hooks())
    log = job.launch(at={16: hang_in_the_next_forward}, expect=-9).log
    assert "rank 0 is in phase 'forward' after iteration 16" in log
    assert 'in stuck_in_c' in report(job, 'rank_0.txt')
    assert (job.status['state'], job.status['iter']) == ('failed', 16)
    launch = job.launch(hooks=hooks('10m'))
    assert not launch.survivors()
    job.assert_same_as_uninterrupted(repeats=True, hooks=hooks()[1:])


def test_it_names_the_rank_that_is_behind(tmp_path):
    job = Job(tmp_path, ranks=3, samples=144, hooks=hooks('3s')[:1])
    job.launch(at={4: hang_in_the_next_forward}, on_rank=1, expect=None)
    assert report(job, 'summary.txt') == (
        "rank 1 is behind, in phase 'forward' after iteration 4; "
        "ranks 0, 2 are in phase 'backward' after iteration 4\n")
    assert 'in stuck_in_c' in report(job, 'rank_1.txt')
    assert 'backward' in report(job, 'rank_2.txt')


def test_validation_has_its_own_timeout(tmp_path):
    job = Job(tmp_path, hooks=hooks(val_timeout='3s'))
    launch = job.launch(at={('val', 12, 1): lambda runner: time.sleep(2),
                            ('val', 24, 1): lambda runner: time.sleep(60)}, expect=-9)
    assert "no progress for 3s: rank 0 is in phase 'validation' after iteration 24" in launch.log
    wait_for(lambda: not launch.survivors(), 10)
