"""`run --on-exit` runs once, learns how the job ended, and never changes that."""
import os
import signal

import pytest

from harness.jobs import wait_for
from harness.launched import Launched, signal_the_launcher
from mm_trainhooks.base.process import has_ended
from mm_trainhooks.launching import on_exit

SHORT = dict(epochs=1, samples=16, validate=False)
TELL = ('printf "%s|%s|%s\\n" "$MM_TRAINHOOKS_STATE" "$MM_TRAINHOOKS_WORK_DIR" '
        '"$MM_TRAINHOOKS_REASON" >> told')


def told(job):
    return [line.split('|') for line in (job.folder / 'told').read_text().splitlines()]


def fail(runner):
    raise ValueError('$(touch injected) "; touch injected\n\0')


def test_a_suspension_and_the_end_are_told_and_a_failing_command_changes_nothing(tmp_path):
    job, flags = Launched(tmp_path, **SHORT), ['--on-exit', f'{TELL}; exit 9']
    job.run(dict(at={2: signal_the_launcher(signal.SIGTERM)}), flags=flags, expect=75)
    assert job.run(flags=flags) == 'mm-trainhooks run: the --on-exit command exited with 9.\n'
    suspended, finished = told(job)
    assert suspended[:2] == ['suspended', str(job.work_dir)] and 'SIGTERM' in suspended[2]
    assert finished == ['finished', str(job.work_dir), '']


def test_giving_up_is_told_once_and_the_reason_stays_text(tmp_path):
    job = Launched(tmp_path, **SHORT)
    job.run(dict(at={1: fail}), flags=['--on-exit', TELL], expect=1)
    (state, _, reason), = told(job)
    assert state == 'failed' and job.launches > 1
    assert reason.startswith('giving up, because') and '$(touch injected)' in reason
    assert not (tmp_path / 'injected').exists()


def test_an_end_before_training_is_told_with_its_cause(tmp_path):
    job, flags = Launched(tmp_path, **SHORT), ['--on-exit', TELL]
    job.run(hooks=['RecomendedHooks'], flags=flags, expect=2)
    job.run(dict(before=lambda: os._exit(128 + signal.SIGKILL)), flags=flags, expect=137)
    typo, killed = told(job)
    assert typo[0] == killed[0] == 'failed'
    assert 'RecomendedHooks' in typo[2] and killed[2].startswith('the command died of SIGKILL')


@pytest.mark.long
@pytest.mark.parametrize('seconds, then, message', [
    (5, 'wait', 'killed after 5 s'), (600, 'kill -INT $PPID; wait', 'killed by Ctrl-C')])
def test_a_command_that_hangs_is_killed_with_its_children(tmp_path, monkeypatch, seconds, then,
                                                          message):
    monkeypatch.setattr(on_exit, 'TIMEOUT_SECONDS', seconds)
    job = Launched(tmp_path, **SHORT)
    said = job.run(dict(before=lambda: os._exit(3)), expect=3,
                   flags=['--on-exit', f'sleep 600 & echo $! > child; {TELL}; {then}'])
    assert message in said and told(job)[0][0] == 'failed'
    wait_for(lambda: has_ended(int((tmp_path / 'child').read_text())))
