import ctypes
import os
import re
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from harness import Job, toy
from harness.containers import become_process_1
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


@pytest.mark.long
def test_it_fires_while_the_gil_is_held_and_the_job_resumes(tmp_path):
    job = Job(tmp_path, hooks=hooks())
    log = job.launch(at={16: hang_in_the_next_forward}, expect=-9).log
    assert "rank 0 is in phase 'forward' after iteration 16" in log
    assert 'in stuck_in_c' in report(job, 'rank_0.txt')
    assert (job.status['state'], job.status['iter']) == ('failed', 16)
    launch = job.launch(hooks=hooks('10m'))
    assert not launch.survivors()
    job.assert_same_as_uninterrupted(repeats=True, hooks=hooks()[1:])


@pytest.mark.long
def test_it_ends_a_trainer_that_is_process_1_of_a_container(tmp_path):
    job = Job(tmp_path, hooks=hooks(), workers=1)
    launch = job.launch(before=become_process_1, at={2: hang_in_the_next_forward}, expect=63)
    assert 'in stuck_in_c' in report(job, 'rank_0.txt')
    assert job.status['state'] == 'failed' and not launch.survivors()


@pytest.mark.long
def test_it_names_the_rank_that_is_behind(tmp_path):
    job = Job(tmp_path, ranks=3, samples=144, hooks=hooks('3s')[:1])
    job.launch(at={4: hang_in_the_next_forward}, on_rank=1, expect=None)
    assert report(job, 'summary.txt') == (
        "rank 1 is behind, in phase 'forward' after iteration 4; "
        "ranks 0, 2 are in phase 'backward' after iteration 4\n")
    assert 'in stuck_in_c' in report(job, 'rank_1.txt')
    assert 'backward' in report(job, 'rank_2.txt')


@pytest.mark.long
def test_validation_has_its_own_timeout(tmp_path):
    job = Job(tmp_path, hooks=hooks(val_timeout='3s'))
    launch = job.launch(at={('val', 12, 1): lambda runner: time.sleep(2),
                            ('val', 24, 1): lambda runner: time.sleep(60)}, expect=-9)
    assert "no progress for 3s: rank 0 is in phase 'validation' after iteration 24" in launch.log
    wait_for(lambda: not launch.survivors(), 10)


class StuckSample(toy.Samples):
    def __getitem__(self, index):
        if index == 7:
            stuck_in_c()
        return super().__getitem__(index)


@pytest.mark.long
def test_it_names_a_stuck_worker_and_its_sample_and_leaves_no_orphan(tmp_path, loop):
    toy.StuckSample = StuckSample
    job = Job(tmp_path, loop=loop, workers=2, dataset='harness.toy.StuckSample',
              hooks=hooks('3s')[:1 if loop == 'iter' else 2])
    launch = job.launch(expect=-9)
    assert re.fullmatch(r"rank 0 is in phase 'data' after iteration \d+(; rank 0's loader worker "
                        r'\d \(process \d+\) has been loading sample 7 for [\d.]+s)+\n',
                        report(job, 'summary.txt'))
    assert 'in stuck_in_c' in report(job, 'rank_0.txt').partition('loading sample 7')[2]
    wait_for(lambda: not launch.survivors(), 10)


def test_watching_workers_changes_nothing(tmp_path):
    job = Job(tmp_path, loop='iter', workers=1, hooks=hooks('10m')[:1])
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[])


def group_timeout(seconds):
    """The ranks meet under the usual timeout first, so that a slow start doesn't count."""
    def meet_again():
        rank, size = toy.rank_and_size()
        dist.barrier()
        dist.destroy_process_group()
        folder = os.path.dirname(os.environ['TOY_TRACE'])
        dist.init_process_group('gloo', f'file://{folder}/meeting', rank=rank, world_size=size,
                                timeout=timedelta(seconds=seconds))
    return meet_again


@pytest.mark.long
def test_it_fires_before_the_process_group_gives_up(tmp_path):
    job = Job(tmp_path, ranks=2, samples=96, hooks=hooks('10m'))
    log = job.launch(before=group_timeout(10), at={4: hang_in_the_next_forward}, on_rank=1,
                     expect=None).log
    assert 'stands still for 5s (the process group gives up after 10s)' in log
    assert report(job, 'summary.txt').startswith('rank 1 is behind')
    assert job.status['reason'].startswith('no progress for 5s: rank 1 is behind')


@pytest.mark.long
def test_a_longer_timeout_is_kept_and_the_stacks_are_written_in_time(tmp_path):
    def stand_still(runner):
        wait_for(lambda: len(list(job.work_dir.glob('hang_*_early/rank_*.txt'))) == 2)

    job = Job(tmp_path, ranks=2, samples=96, epochs=1, hooks=hooks('1h'))
    log = job.launch(before=group_timeout(8), at={4: stand_still}).log
    assert 'No progress for 4s' in log and job.status['state'] == 'finished'
    assert 'in stand_still' in report(job, 'rank_1.txt')
