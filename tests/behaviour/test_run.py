"""`mm-trainhooks run`: what it restarts, what it does not, and what it says."""
import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from harness import STACK, main, troubles
from harness.jobs import wait_for
from harness.launched import HOOK, Launched, signal_the_launcher
from mm_trainhooks import hooks
from mm_trainhooks.base import process
from mm_trainhooks.launching import hook_list
from mm_trainhooks.stopping import control, status
from mm_trainhooks.stopping.requests import Request

SHORT = dict(epochs=1, validate=False)


def hang(runner):
    time.sleep(600)


def is_alive(pid):
    return not process.has_ended(pid)


@pytest.mark.parametrize('number, code', [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_signal_suspends_and_the_same_command_goes_on(tmp_path, number, code):
    job = Launched(tmp_path, ranks=2, samples=96, **SHORT)
    said = job.run(dict(at={7: signal_the_launcher(number)}, on_rank=0), expect=code)
    assert (said, job.launches, job.status['state']) == ('', 1, 'suspended')
    assert job.run() == ''
    job.assert_same_as_uninterrupted()
    assert not list(tmp_path.glob('.mm_trainhooks*')) and not list(tmp_path.glob('state/*/*'))


def test_a_signal_reaches_a_trainer_on_another_node(tmp_path):
    def elsewhere():
        process._here = lambda: 'another node'

    def signal_run(runner):
        os.kill(int(os.environ['LAUNCHER_PID']), signal.SIGTERM)
        wait_for(lambda: any(thread._target.__self__._requests.reason(Request.PREEMPT)
                             for thread in threading.enumerate() if 'control' in thread.name))

    job = Launched(tmp_path, **SHORT)
    job.run(dict(before=elsewhere, at={3: signal_run}), expect=75)
    assert (job.status['iter'], job.status['reason']) == (3, 'a signal to mm-trainhooks run')


@pytest.mark.long
def test_kills_and_crashes_end_in_the_same_weights(tmp_path, loop):
    job = Launched(tmp_path, loop=loop)
    said = job.run(dict(at={9: 'SIGKILL'}), dict(at={17: 'raise'}), dict(at={18: 'raise'}),
                   dict(at={29: 'SIGKILL'}), {}, hooks=['AutoResumeHook(save_every=1)'])
    assert said.count('starting the command again') == 4
    assert 'died of SIGKILL' in said and 'MemoryError: planted failure' in said
    job.assert_same_as_uninterrupted(repeats=True)


@pytest.mark.long
def test_one_killed_rank_and_a_hang_end_in_the_same_weights(tmp_path):
    job = Launched(tmp_path, ranks=2, samples=96, **SHORT)
    watched = dict(hooks=[dict(type='HangWatchdogHook', timeout=2)], at={9: hang}, on_rank=1)
    said = job.run(dict(at={7: 'SIGKILL'}, on_rank=1), watched, {})
    assert 'The cause: rank 1 ended without a word: it was killed' in said
    assert 'no progress for 2s' in said
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_step_that_always_raises_is_given_up_even_behind_tee(tmp_path):
    job = Launched(tmp_path, **SHORT)
    said = job.run(dict(at={3: 'raise'}), shell=lambda launch: launch.wait(1) and 0, expect=1)
    assert job.launches == 3
    assert ('giving up, because 3 launches in a row got no further. The cause: MemoryError: '
            'planted failure') in said.splitlines()[-1]


def test_a_relaunch_that_fails_at_once_behind_tee_is_no_success(tmp_path):
    job = Launched(tmp_path, **SHORT)
    said = job.run(dict(at={3: 'raise'}), dict(before=lambda: 1 / 0), expect=1,
                   shell=lambda launch: launch.wait(1) and 0)
    assert 'the command exited with 0 before training began' in said


def test_a_hook_that_exits_with_0_is_no_crash(tmp_path):
    job = Launched(tmp_path, **SHORT)
    assert job.run(dict(at={3: lambda runner: sys.exit(0)})) == '' and job.launches == 1


def test_saves_that_are_never_resumed_from_are_no_progress(tmp_path):
    def wipe(launch):
        launch.wait(1)
        for path in job.work_dir.glob('*.pth'):
            path.unlink()
        return 1

    job = Launched(tmp_path, **SHORT)
    assert 'got no further' in job.run(dict(at={11: 'raise'}), shell=wipe, expect=1)
    assert job.launches == 4


@pytest.mark.parametrize('wish, code, state', [(Request.PAUSE, 75, 'suspended'),
                                               (Request.CANCEL, 0, 'cancelled')])
def test_stop_and_cancel_are_final(tmp_path, wish, code, state):
    def stop(runner):
        control.send(job.work_dir, wish, job.status['launch_id'])
        wait_for(lambda: job.status.get('asked_to_stop'))

    job = Launched(tmp_path, **SHORT)
    job.run(dict(at={3: stop}), expect=code)
    assert (job.launches, job.status['state']) == (1, state)


@pytest.mark.parametrize('field, value, launches, words', [
    ('asked_to_stop', True, 1, 'had been asked to stop'),
    ('relaunch', False, 1, 'asked not to be started again'),
    ('relaunch', True, 5, 'starting the command again')])
def test_the_job_has_a_say(tmp_path, field, value, launches, words):
    def note_it(launch):
        code, = launch.wait(None).codes
        if code:
            status.write(job.work_dir, {**job.status, field: value,
                                        'incident': f'step at iteration {job.launches}'})
        return code

    job = Launched(tmp_path, **SHORT)
    said = job.run(*[dict(at={1: 'raise'})] * 4, {}, shell=note_it, expect=int(launches == 1))
    assert words in said and job.launches == launches


def test_a_job_that_cannot_resume_is_not_started_again(tmp_path):
    job = Launched(tmp_path, **SHORT)
    assert 'would start over' in job.run(dict(at={3: 'raise'}), hooks=['GradChecker'], expect=1)
    assert job.launches == 1


def test_a_script_that_picks_a_new_work_dir_is_not_started_a_third_time(tmp_path):
    def in_a_new_folder():
        train = main.stack.train
        main.stack.train = lambda options, folder: train(options, folder / str(time.time_ns()))

    job = Launched(tmp_path, **SHORT)
    said = job.run(dict(before=in_a_new_folder, at={11: 'raise'}), expect=1)
    assert 'nothing will resume' in said and 'each launch has a new work dir' in said
    assert job.launches == 2


def test_a_script_that_wipes_the_record_of_its_incidents_does_not_loop(tmp_path):
    job = Launched(tmp_path, net='harness.troubles.Net', drive=troubles.drive,
                   env=troubles.plan(raises=[3]), **SHORT)
    said = job.run(dict(before=lambda: shutil.rmtree(job.work_dir, ignore_errors=True)),
                   hooks=['RecoveryHook'], expect=75)
    assert 'the script empties its work dir' in said and job.launches == 2


def test_a_mistake_in_the_record_of_incidents_is_not_tried_again(tmp_path):
    job = Launched(tmp_path, **SHORT)
    job.work_dir.mkdir()
    (job.work_dir / 'recovery.json').write_text('{"incidents": [],}')
    assert 'not valid JSON' in job.run(hooks=['RecoveryHook'], expect=2)
    assert job.launches == 1


def test_a_hook_of_the_config_stays_single_and_takes_the_arguments(tmp_path):
    def look(runner):
        hook, = (hook for hook in runner.hooks if isinstance(hook, hooks.AutoResumeHook))
        print('arguments:', hook.keep, hook.exit_code, hook.save_iterations)

    job = Launched(tmp_path, hooks=[dict(type='AutoResumeHook', keep=7, exit_code=9)], **SHORT)
    job.run(dict(at={1: look, 2: 'SIGTERM'}), hooks=[f'{HOOK}, autoresumehook(keep=3)'], expect=9)
    assert 'arguments: 3 9 5' in job.log


def test_a_wrong_argument_is_not_tried_again(tmp_path):
    job = Launched(tmp_path, **SHORT)
    said = job.run(hooks=['AutoResumeHook(keep=0)'], expect=2)
    assert '--hooks AutoResumeHook: keep=0 is not allowed' in said and job.launches == 1


def test_an_evaluation_is_left_alone(tmp_path):
    def evaluate(runner, train):
        runner.val() if STACK == 'engine' else runner.val(runner.toy_arguments[0][1])
        assert not any(type(hook).__module__.startswith('mm_trainhooks') for hook in runner.hooks)
        print('evaluated at', runner.iter)

    job = Launched(tmp_path, epochs=1, stock_checkpoints=None,
                   workflow=[('train', 1), ('val', 1)], config=dict(log_config=None))
    job.launch(hooks=[dict(type='AutoResumeHook')])
    resume = {} if STACK == 'engine' else dict(resume=True)
    assert 'no runner took the hooks' in job.run(dict(drive=evaluate, **resume))
    assert STACK == 'engine' or 'evaluated at 12' in job.log


def test_a_failure_after_training_is_the_commands_own(tmp_path):
    job = Launched(tmp_path, **SHORT)
    said = job.run(shell=lambda launch: launch.wait() and 7, expect=7)
    assert 'training is finished, but the command exited with 7' in said and job.launches == 1


def test_a_stopped_script_does_not_go_on_and_leaves_nothing(tmp_path):
    def script(launch):
        daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)
        (tmp_path / 'daemon').write_text(str(daemon.pid))
        launch.wait(75)
        time.sleep(600)

    job = Launched(tmp_path, **SHORT)
    job.run(dict(at={3: signal_the_launcher(signal.SIGTERM)}), shell=script, expect=75,
            env={'WIND_DOWN_SECONDS': '0.5'})
    assert not is_alive(int((tmp_path / 'daemon').read_text()))


def test_a_rank_that_hangs_after_its_failure_is_ended(tmp_path):
    def hang_on_the_way_out(runner, train):
        try:
            train()
        finally:
            hang(runner)

    job = Launched(tmp_path, **SHORT)
    said = job.run(dict(at={7: 'raise'}, drive=hang_on_the_way_out), {},
                   env={'STRAGGLER_SECONDS': '0.5'})
    assert 'the ranks that are still there are killed' in said
    job.assert_same_as_uninterrupted(repeats=True)


def test_the_job_saves_and_ends_if_run_is_killed(tmp_path):
    def kill_run(runner):
        launcher = int(os.environ['LAUNCHER_PID'])
        os.kill(launcher, signal.SIGKILL)
        wait_for(lambda: not is_alive(launcher))
        time.sleep(1)  # it looks once a second

    job = Launched(tmp_path, **SHORT)
    job.run(dict(at={3: kill_run}), expect=-signal.SIGKILL)
    wait_for(lambda: job.status['state'] != 'running' and not is_alive(job.status['pid']))
    assert (job.status['state'], job.status['iter']) == ('suspended', 3)
    assert not list(tmp_path.glob('.mm_trainhooks*'))


def test_names_of_hooks_are_known_without_importing_them():
    typed = hook_list.parse('''mm_trainhooks.autoresumehook(out_dir="é ' x",keep=3),GradChecker''')
    assert hook_list.parse(hook_list.as_text(typed)) == typed == [
        ('AutoResumeHook', dict(out_dir="é ' x", keep=3)), ('GradChecker', {})]


def test_hooks_as_people_type_them():
    parser = argparse.ArgumentParser()
    hook_list.add_argument(parser)
    given = parser.parse_args(['--hooks', 'GradChecker', 'RecoveryHook(spike=none)', '--hooks',
                               'gradchecker(on_nonfinite=skip)', 'AutoResumeHook(exact=false)'])
    assert hook_list.parse(','.join(given.hooks)) == [
        ('RecoveryHook', dict(spike=None)), ('GradChecker', dict(on_nonfinite='skip')),
        ('AutoResumeHook', dict(exact=False))]


def test_commands_as_people_type_them(tmp_path):
    assert 'it is 1' in real_run(tmp_path, '--', 'A=1', 'sh', '-c', 'echo it is $A')
    assert 'is empty' in real_run(tmp_path, '--', '', 'train.py', expect=2)
    # Built for an old glibc, Python hands a script without a first line to sh by itself.
    (tmp_path / 'train.sh').write_text('echo sh ran it; exit 2')
    (tmp_path / 'train.sh').chmod(0o755)
    said = real_run(tmp_path, '--', './train.sh', expect=2)
    assert 'Put `bash` or' in said or 'sh ran it' in said


def real_run(folder, *words, expect=0, **env):
    done = subprocess.run(
        [sys.executable, '-m', 'mm_trainhooks', 'run', *words], cwd=folder, text=True, timeout=120,
        env={**os.environ, **env}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == expect, done.stdout
    return done.stdout


def test_other_pythons_and_their_sitecustomize_are_left_as_they_are(tmp_path):
    (tmp_path / 'sitecustomize.py').write_text('print("theirs ran")')
    code = 'import sys; print(sys.path, sorted(sys.modules), sys.modules["sitecustomize"],sys.argv)'
    words = [sys.executable, '-c', code, '--', 'a b', '$HOME']
    path = f'{tmp_path}{os.pathsep}{os.environ["PYTHONPATH"]}'
    alone = subprocess.check_output(words, cwd=tmp_path, text=True,
                                    env={**os.environ, 'PYTHONPATH': path})
    output = real_run(tmp_path, '--', *words, PYTHONPATH=path)
    assert output.startswith(f'theirs ran\n{alone}mm-trainhooks run: no runner took the hooks')


@pytest.mark.long
def test_a_command_without_a_runner_runs_once_and_leaves_no_orphan(tmp_path):
    output = real_run(tmp_path, '--', 'sh', '-c', 'setsid sleep 600 & echo $!; exit 3', expect=3)
    assert output.count('no runner took the hooks') == 1
    assert not is_alive(int(output.split()[0]))


def test_a_signal_before_any_runner_reaches_the_command(tmp_path):
    real_run(tmp_path, '--', 'sh', '-c', 'kill -USR1 $PPID; exec sleep 600', expect=138)


@pytest.mark.parametrize('words, message', [
    (['--', 'no such program'], 'no such program could not be started: No such file'),
    (['--hooks', 'AutoResume', '--', 'true'], 'the hooks are AutoResumeHook, '),
    (['--hooks', 'GradChecker(x=f())', '--', 'true'], "--hooks 'GradChecker(x=f())'"),
    (['--hooks', 'GradChecker'], 'required: -- COMMAND')])
def test_mistakes_are_explained(tmp_path, words, message):
    assert message in real_run(tmp_path, *words, expect=2)


@pytest.mark.parametrize('words', [['--help'], ['status', 'work'], ['stop', 'work'],
                                   ['run', '--hooks', 'GradChecker', '--', 'true']])
def test_light_commands_import_neither_torch_nor_a_stack(tmp_path, words):
    (tmp_path / 'work').mkdir()
    status.write(tmp_path / 'work', dict(state='running', launch_id='a', updated=time.time()))
    script = Path(tmp_path, 'mm-trainhooks')  # as pip writes it
    script.write_text('from mm_trainhooks.cli import main\nraise SystemExit(main())\n')
    for start in ([script], ['-m', 'mm_trainhooks']):
        done = subprocess.run([sys.executable, '-X', 'importtime', *start, *words], cwd=tmp_path,
                              capture_output=True, text=True, check=True)
        imported = {line.split('|')[-1].strip() for line in done.stderr.splitlines()}
        assert 'mm_trainhooks.cli' in imported
        assert not imported & {'torch', 'numpy', 'mmengine', 'mmcv'}
