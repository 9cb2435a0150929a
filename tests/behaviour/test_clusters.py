"""Deadlines, ADLR's SDK (a stand-in: the real one is private), `status` and `stop`."""
import json
import os
import signal
import time

import pytest

from harness import Job
from harness.jobs import wait_for
from mm_trainhooks.cli import main

SDK = '''
from harness import toy

class AutoResume:
    polls = 0

    @staticmethod
    def init():
        toy.record('sdk', call='init')

    @staticmethod
    def get_resume_details():
        return None

    @classmethod
    def termination_requested(cls):
        cls.polls += 1
        return cls.polls == 3 and toy.rank_and_size()[0] == toy.rank_and_size()[1] - 1

    @staticmethod
    def request_resume(user_dict):
        toy.record('sdk', call='request_resume', saved=toy.os.path.exists(user_dict['checkpoint']))
'''


@pytest.fixture
def adlr(tmp_path):
    (tmp_path / 'scripts/userlib').mkdir(parents=True)
    (tmp_path / 'scripts/userlib/auto_resume.py').write_text(SDK)
    return {'SUBMIT_SCRIPTS': str(tmp_path / 'scripts')}


@pytest.mark.parametrize('ranks', [1, 2])
def test_adlr_is_polled_and_asked_to_resume_after_the_save(tmp_path, adlr, ranks):
    job = Job(tmp_path, ranks=ranks, samples=48 * ranks,
              hooks=[dict(type='AutoResumeHook', interval=5)])
    job.launch(env=adlr, expect=0)
    assert (job.status['state'], job.status['iter']) == ('suspended', 14 + ranks)
    assert job.events('sdk') == [dict(event='sdk', call='init'),
                                 dict(event='sdk', call='request_resume', saved=True)]
    assert job.events('sdk', 1) == [dict(event='sdk', call='init')] * (ranks - 1)
    job.launch()
    job.assert_same_as_uninterrupted()


def test_an_absent_sdk_makes_no_noise(tmp_path):
    log = Job(tmp_path / 'job').launch(env={'SUBMIT_SCRIPTS': str(tmp_path)}).log
    assert 'ADLR' not in log


def test_ctrl_c_does_not_requeue(tmp_path, adlr):
    job = Job(tmp_path)
    job.launch(env=adlr, at={3: 'SIGINT'}, expect=130)
    assert len(job.events('sdk')) == 1


def test_requeueing_ends_after_three_launches_without_progress(tmp_path, adlr):
    job = Job(tmp_path, env=adlr, at={('val', 12, 0): 'SIGTERM'})
    for _ in range(3):  # the first of them trains
        job.launch(expect=0)
    assert '3 launches in a row have made no progress' in job.launch(expect=75).log
    job.launch(at={14: 'SIGTERM'}, expect=0)
    assert job.status['requeued']


def test_time_limit_suspends_before_the_limit_allowing_for_slow_steps(tmp_path):
    """The job's clock is ours: each step takes 100 s, of a limit of 1,000."""
    def own_clock():
        real, real_monotonic = time.time, time.monotonic
        time.time = lambda: real() + 100 * len(job.steps)
        time.monotonic = lambda: real_monotonic() + 100 * len(job.steps)

    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', time_limit='16m40s', save_every=None)])
    job.launch(before=own_clock, expect=75)
    assert job.status['iter'] == 8
    assert job.status['reason'] == 'time_limit=16m40s is nearly up'


def status(job, capsys):
    assert main(['status', str(job.work_dir), '--json']) == 0
    return json.loads(capsys.readouterr().out)


def start_slowly(job):
    before = len(job.steps)
    launch = job.start(at=dict.fromkeys(range(1000), lambda runner: time.sleep(0.05)))
    wait_for(lambda: len(job.steps) > before + 1)  # the first step says nothing about the pace
    return launch


def test_status_and_stop(tmp_path, adlr, capsys):
    job = Job(tmp_path, epochs=80, env=adlr, hooks=[dict(type='AutoResumeHook', interval=10**6)])
    launch = start_slowly(job)
    assert status(job, capsys)['state'] == 'running'
    assert main(['stop', str(job.work_dir)]) == 0
    launch.wait(75)  # with no requeue
    capsys.readouterr()
    fields = status(job, capsys)
    assert (fields['state'], fields['reason']) == ('suspended', 'mm-trainhooks stop')
    assert fields['seconds_left'] > 0.04 * (960 - fields['iter'])
    assert main(['stop', str(job.work_dir)]) == 2
    assert 'no job is running' in capsys.readouterr().err

    launch = start_slowly(job)
    main(['stop', str(job.work_dir), '--cancel'])
    launch.wait(0)
    main(['status', str(job.work_dir)])
    text = capsys.readouterr().out
    for part in ('cancelled', f'iteration {len(job.steps)} of 960', job.checkpoints[-1].name,
                 'launches:    2'):
        assert part in text


def test_a_dead_job_is_not_running_and_its_request_never_stops_the_next(tmp_path, capsys):
    job = Job(tmp_path)
    launch = start_slowly(job)
    os.kill(launch.pids[0], signal.SIGSTOP)
    assert main(['stop', str(job.work_dir)]) == 0
    os.kill(launch.pids[0], signal.SIGKILL)
    launch.wait(-9)
    capsys.readouterr()
    assert status(job, capsys)['state'] == 'failed'
    job.launch(at={30: lambda runner: wait_for(
        lambda: not (job.work_dir / '.mm_trainhooks.pause').exists())})
    assert job.status['state'] == 'finished'


def test_status_of_a_folder_with_no_run(tmp_path, capsys):
    assert main(['status', str(tmp_path)]) == 2
    assert 'has no status.json' in capsys.readouterr().err
