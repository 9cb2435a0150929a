"""`mm-trainhooks run` around what real scripts do: odd work dirs, sweeps, and a troubled start."""
import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import STACK, main, toy
from harness.jobs import wait_for
from harness.launched import HOOK, Launched
from mm_trainhooks import cli
from mm_trainhooks.cli.work_dir import read_status
from mm_trainhooks.hangs.startup import Activity
from mm_trainhooks.launching import notice
from mm_trainhooks.run import ResumeError

SHORT = dict(epochs=1, validate=False)


def hang(*args):
    time.sleep(600)


def other_ranks_elsewhere():
    train = main.stack.train
    main.stack.train = lambda options, folder: train(
        options, folder.with_name('elsewhere') if toy.rank_and_size()[0] else folder)


@pytest.mark.long
def test_ranks_that_each_have_another_work_dir(tmp_path):
    job = Launched(tmp_path, ranks=2, samples=96, **SHORT)
    assert job.run(dict(before=other_ranks_elsewhere, at={3: 'SIGTERM'}), expect=75) == ''
    said = job.run(dict(before=other_ranks_elsewhere, at={9: 'raise'}, on_rank=1),
                   dict(before=other_ranks_elsewhere))
    assert said.count('\n') == 1 and 'The cause: MemoryError: planted failure (on rank 1' in said
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_script_that_empties_its_work_dir_is_named_and_its_checkpoint_is_kept(tmp_path):
    wiping = dict(before=lambda: shutil.rmtree(job.work_dir, ignore_errors=True), at={7: 'SIGTERM'})
    job = Launched(tmp_path, **SHORT)
    assert job.run(wiping, expect=75) == ''
    said = job.run(wiping, expect=75)
    kept, = tmp_path.glob('work_rescued_*/*.pth')
    assert 'nothing will resume: the command deleted' in said and f'was kept as {kept}' in said

    shutil.rmtree(job.work_dir)  # by the user, which needs no remark
    assert job.run(dict(resume=kept)) == ''
    assert job.iterations[-6:] == [6, *range(7, 12)]
    assert job.result == job.uninterrupted().result


class Missing(toy.Samples):
    def __init__(self, size, training=True):
        raise FileNotFoundError('no infos.pkl\nin data/')


@pytest.mark.skipif(STACK != 'engine', reason='MMCV 1.x builds the dataset before the runner')
def test_the_last_line_has_the_cause_of_a_failure_that_no_hook_saw(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, 'Missing', Missing, raising=False)
    said = Launched(tmp_path, dataset='harness.toy.Missing').run(expect=1)
    assert said.splitlines()[-1].endswith('The cause: FileNotFoundError: no infos.pkl in data/')


@pytest.mark.parametrize('script, outer', [
    ('import no_such_plugin', ''),
    # As MMCV 1.x does with `custom_imports`.
    ('try: import no_such_plugin\nexcept ImportError: raise ImportError', 'ImportError, after ')])
def test_the_last_line_and_the_status_have_the_cause_of_a_failure_before_any_runner(
        tmp_path, script, outer):
    done = subprocess.run(
        [sys.executable, '-m', 'mm_trainhooks', 'run', '--work-dir', 'work', '--', sys.executable,
         '-c', script], cwd=tmp_path, text=True, capture_output=True, timeout=120)
    cause = f"{outer}ModuleNotFoundError: No module named 'no_such_plugin' (before training began)"
    assert done.returncode == 1 and done.stderr.splitlines()[-1].endswith(cause)
    assert 'Traceback' in done.stderr
    fields = read_status(tmp_path / 'work')
    assert (fields['state'], fields['reason']) == ('failed', cause)


def test_a_run_that_refuses_to_resume_is_not_started_again(tmp_path):
    def refuse(runner):
        raise ResumeError('the config was edited')

    job = Launched(tmp_path, **SHORT)
    assert 'the config was edited' in job.run(dict(at={1: refuse}), expect=2)
    assert job.launches == 1


@pytest.mark.parametrize('pruned', ['first', 'last'])
def test_a_sweep_that_drops_a_trial_runs_once(tmp_path, pruned):
    def sweep():
        def trials(options, folder):
            for name in ('first', 'last'):
                with contextlib.suppress(MemoryError):
                    train(dataclasses.replace(options, at={7: 'raise'} if name == pruned else {}),
                          folder / name)

        train, main.stack.train = main.stack.train, trials

    job = Launched(tmp_path, **SHORT)
    said = job.run(dict(before=sweep))
    assert job.launches == 1 and f'left the run in {job.work_dir / pruned} unfinished' in said


@pytest.mark.parametrize('flags, code, state', [([], 75, 'suspended'),
                                                (['--cancel'], 0, 'cancelled')])
def test_status_and_stop_work_while_the_command_starts(tmp_path, flags, code, state):
    def starting():
        toy.record('seen', state=read_status(job.work_dir)['state'])
        assert cli.main(['stop', *flags, str(job.work_dir)]) == 0
        if not flags:
            hang()

    def training(runner):
        wait_for(lambda: job.status.get('asked_to_stop'))

    job = Launched(tmp_path, **SHORT)
    job.run(dict(before=starting, at={1: training}), flags=['--work-dir', 'work'], expect=code)
    assert job.events('seen')[0]['state'] == notice.STARTING
    assert (job.launches, read_status(job.work_dir)['state']) == (1, state)
    assert job.run(flags=['--work-dir', 'work']) == ''  # the request was for that `run` alone
    assert not list(job.work_dir.glob('.mm_trainhooks.run*'))


def test_a_work_dir_that_the_job_does_not_use_is_named(tmp_path):
    said = Launched(tmp_path, **SHORT).run(flags=['--work-dir', 'other'])
    assert f'and not in --work-dir {tmp_path / "other"}' in said


def in_before_run(action):
    def drive(runner, train):
        if toy.rank_and_size()[0] == toy.rank_and_size()[1] - 1:
            hook, = (hook for hook in runner.hooks if isinstance(hook, toy.Counter))
            hook.before_run = action
        train()
    return drive


def hang_on_the_last_rank():
    if int(os.environ.get('RANK', 0)) == int(os.environ.get('WORLD_SIZE', 1)) - 1:
        hang()


@pytest.mark.long
@pytest.mark.parametrize('ranks', [1, 2])
@pytest.mark.parametrize('changes, words', [
    (dict(before=hang_on_the_last_rank), 'no progress for 3s before training began'),
    (dict(drive=in_before_run(hang)), " in phase 'starting' after iteration 0")],
    ids=['before the runner', 'in a hook'])
def test_a_hang_before_the_first_iteration_is_ended_and_relaunched(tmp_path, changes, words, ranks):
    job = Launched(tmp_path, ranks=ranks, samples=48 * ranks, **SHORT)
    said = job.run(changes, {}, hooks=[HOOK, 'HangWatchdogHook(timeout=3)'])
    assert words in said
    job.assert_same_as_uninterrupted(repeats=True)


def download(*args):
    with open(os.devnull, 'wb', buffering=0) as file:
        for _ in range(100):
            file.write(bytes(1 << 20))
            time.sleep(0.05)


@pytest.mark.long
def test_a_long_start_of_one_rank_is_no_hang_of_the_other(tmp_path):
    job = Launched(tmp_path, ranks=2, samples=96, **SHORT)
    assert job.run(dict(drive=in_before_run(download)),
                   hooks=[HOOK, 'HangWatchdogHook(timeout=4)']) == ''


def test_a_process_that_sleeps_shows_no_sign_of_life():
    with subprocess.Popen(['sleep', '600']) as sleeper:
        try:
            wait_for(lambda: ') S ' in Path(f'/proc/{sleeper.pid}/stat').read_text())
            activity = Activity()
            activity.seen([sleeper.pid])
            assert not activity.seen([sleeper.pid])
        finally:
            sleeper.kill()
