"""`status.json` gives the real cause, and nothing that is wrong with it stops a run."""
import json
import os
import signal
import time

import pytest

from harness import Job, toy
from harness.jobs import wait_for
from mm_trainhooks.base.process import descendants
from mm_trainhooks.cli import main
from mm_trainhooks.cli.work_dir import read_status
from mm_trainhooks.stopping import control, status
from mm_trainhooks.stopping.supervisor import Supervisor


def test_the_first_cause_comes_with_its_rank_and_samples(tmp_path):
    job = Job(tmp_path, ranks=3, samples=144)
    log = job.launch(at={5: 'raise'}, on_rank=1, expect=1).log
    indices = ', '.join(map(str, job.events('step', 1)[-1]['indices']))
    cause = ('MemoryError: planted failure (on rank 1, in iteration 5, '
             f'samples: dataset indices {indices})')
    assert (job.status['state'], job.status['reason']) == ('failed', cause)
    assert f'The first cause: {cause}' in log

    job.launch(at={7: 'SIGKILL'}, on_rank=2, expect=[1, 1, -9])
    assert job.status['reason'].startswith('another rank is gone without a word')


@pytest.mark.parametrize('beats', [True, False])
def test_the_first_cause_is_known_though_rank_0_never_raises(tmp_path, beats):
    """As under NCCL, where it waits for the failed rank until the launcher kills it."""
    def fail_or_wait(runner):
        if toy.rank_and_size()[0]:
            raise MemoryError('planted failure')
        wait_for(lambda: job.status['state'] == 'failed' if beats
                 else status.first_failure(job.work_dir, job.status['launch_id']))
        os.kill(os.getpid(), signal.SIGKILL)

    job = Job(tmp_path, ranks=2, samples=96)
    job.launch(at={5: fail_or_wait}, expect=[-9, 1],
               before=lambda: setattr(control, 'HEARTBEAT_SECONDS', 0.1 if beats else 1000))
    assert job.status['state'] == ('failed' if beats else 'running')
    assert read_status(job.work_dir)['reason'].startswith('MemoryError: planted failure (on rank 1')


def test_damaged_fields_stop_neither_a_command_nor_the_run(tmp_path, capsys):
    job = Job(tmp_path)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    path, sound = job.work_dir / 'status.json', job.status
    for name in sound.keys() - {'state'}:
        for value in (None, 'three', [], {}, -1, float('nan'), 1e400, 10 ** 400):
            path.write_text(json.dumps({**sound, 'state': 'running', name: value}))
            assert main(['status', str(job.work_dir)]) == 0, (name, value)
    path.write_text('{"state": "running"}')
    assert main(['stop', str(job.work_dir)]) == 2

    for text in ('{"launches": null}', '{"state": "runn', '[]'):
        path.write_text(text)
        capsys.readouterr()
        assert main(['status', str(job.work_dir)]) == 2
        assert 'status.json is damaged' in capsys.readouterr().err

    path.write_text(json.dumps(dict.fromkeys(sound)))
    job.launch()
    assert (job.status['state'], job.status['launches']) == ('finished', 1)
    job.assert_same_as_uninterrupted()


def test_no_status_field_changes_while_the_heartbeat_serialises(tmp_path):
    """The heartbeat is held in the middle of its write until training has had its chance."""
    def slow_heartbeat():
        write, control.HEARTBEAT_SECONDS = status.write, 0

        def held(work_dir, fields):
            if len(job.steps) == 12 and not job.events('held'):
                before = dict(fields)
                toy.record('held')
                wait_for(lambda: job.events('validation'))
                time.sleep(0.3)
                toy.record('released', unchanged=fields == before)
            write(work_dir, fields)

        def wait_for_heartbeat(runner):
            supervisor = runner.call_hook.__self__.find(Supervisor)
            wait_for(lambda: supervisor.saver.poll() or supervisor.saver.latest)
            status.write = held
            wait_for(lambda: job.events('held'))

        job.options.at[('val', 12, 2)] = wait_for_heartbeat

    job = Job(tmp_path, epochs=1)
    job.launch(before=slow_heartbeat)
    assert job.events('released') == [{'event': 'released', 'unchanged': True}]
    assert 'validation_seconds' in job.status


@pytest.mark.parametrize('hook', ['IterationTimer', 'AutoResumeHook'])
def test_no_worker_is_left_when_training_returns_not_even_as_a_zombie(tmp_path, hook):
    """MMEngine's iteration loop starts them before any hook runs, and they are busy to the end."""
    def drive(runner, train):
        train()
        toy.record('left', processes=descendants(os.getpid()))

    job = Job(tmp_path, loop='iter', epochs=1, samples=400, workers=1, validate=False,
              hooks=[dict(type=hook)])
    job.launch(drive=drive)
    assert job.events('left')[0]['processes'] == []


def test_a_report_piped_into_head(tmp_path, monkeypatch):
    job = Job(tmp_path, hooks=[dict(type='IterationTimer'), dict(type='AutoResumeHook')])
    job.launch()
    for command in ('report', 'status'):
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, 'w') as closed_pipe, monkeypatch.context() as patch:
            patch.setattr('sys.stdout', closed_pipe)
            assert main([command, str(job.work_dir)]) == 0
    assert (job.work_dir / 'report.html').exists()
