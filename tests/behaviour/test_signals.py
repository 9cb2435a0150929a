import fcntl
import os
import signal
import subprocess
import sys
import termios
import threading
import time

import pytest
import torch

from harness import Job, toy
from harness.jobs import wait_for


@pytest.mark.parametrize('name, code', [('SIGTERM', 75), ('SIGUSR1', 75), ('SIGUSR2', 75),
                                        ('SIGINT', 130)])
def test_suspension_saves_reports_and_runs_no_closing_hook(tmp_path, name, code):
    job = Job(tmp_path / 'a folder with spaces and é')
    log = job.launch(at={17: name}, expect=code).log
    expected = 'iter_0000000017_epoch_0001_inneriter_00000005.pth'
    assert {key: job.status[key] for key in ('state', 'iter', 'reason', 'checkpoint')} == dict(
        state='suspended', iter=17, reason='Ctrl-C' if code == 130 else name, checkpoint=expected)
    assert os.readlink(job.work_dir / 'latest_iter.pth') == expected
    assert job.stages == [('after_train_epoch', 12)]
    assert 'saves and exits on SIGTERM' in log
    assert 'Starting at iteration 0' in log

    safely = dict(weights_only=True) if torch.__version__ >= '2' else {}
    meta = torch.load(job.work_dir / expected, **safely)['meta']
    assert (meta['iter'], meta['epoch'], meta['inner_iter']) == (17, 1, 5)
    assert meta['mm_trainhooks']['format'] == 3

    assert f'Resuming at iteration 17 (epoch 2, batch 5) from {job.work_dir}' in job.launch().log
    assert (job.status['state'], job.status['iter'], job.status['launches']) == ('finished', 36, 2)


@pytest.mark.long
def test_exit_code_out_dir_and_keep(tmp_path):
    out_dir = tmp_path / 'elsewhere'
    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', exit_code=9, out_dir=str(out_dir),
                                    save_every=2, keep=3)])
    job.launch(at={17: 'SIGTERM'}, expect=9)
    assert [path.name[:15] for path in sorted(out_dir.glob('iter_*'))] == [
        'iter_0000000014', 'iter_0000000016', 'iter_0000000017']
    assert not job.checkpoints
    job.launch()
    assert job.iterations == list(range(36))


def test_save_every_as_a_duration(tmp_path):
    job = Job(tmp_path, validate=False, stock_checkpoints=None,
              hooks=[dict(type='AutoResumeHook', save_every='0.3s', keep=50)])
    job.launch(at={5: lambda runner: time.sleep(0.35)})
    assert 'iter_0000000005' in [path.name[:15] for path in job.checkpoints]
    assert len(job.checkpoints) < 20


@pytest.mark.slow
def test_a_storm_of_signals_in_a_real_launch_still_gives_the_exit_code(tmp_path):
    job = Job(tmp_path, workers=2, persistent=True, epochs=1000)
    process = subprocess.Popen([sys.executable, *job.command()], start_new_session=True,
                               stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: len(job.steps) > 14)
        wait_for(lambda: os.killpg(process.pid, signal.SIGTERM) or process.poll() is not None)
    finally:
        process.kill()
    assert process.returncode == 75, process.stderr.read()
    assert (job.status['state'], job.status['iter']) == ('suspended', len(job.steps))


def test_second_ctrl_c_aborts_only_after_a_second(tmp_path):
    def twice(pause):
        def press(runner):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(pause)
            os.kill(os.getpid(), signal.SIGINT)
        return press

    job = Job(tmp_path)
    job.launch(at={3: twice(0)}, expect=130)
    assert 'KeyboardInterrupt' in job.launch(at={6: twice(1.05)}, expect=1).log
    assert job.status['state'] == 'failed'
    assert [path.name[:15] for path in job.checkpoints] == ['iter_0000000003']


def test_handlers_come_back_after_training(tmp_path):
    def drive(runner, train):
        train()
        os.kill(os.getpid(), signal.SIGTERM)

    Job(tmp_path).launch(drive=drive, expect=-signal.SIGTERM)


def test_a_forked_helper_can_still_be_terminated(tmp_path):
    def fork_and_terminate(runner):
        ready, tell = os.pipe()
        child = os.fork()
        if not child:
            os.write(tell, b'.')
            for _ in range(1000):
                time.sleep(0.01)
            os._exit(0)
        os.read(ready, 1)
        os.kill(child, signal.SIGTERM)
        toy.record('child', signal=os.WTERMSIG(os.waitpid(child, 0)[1]))

    job = Job(tmp_path)
    job.launch(at={3: fork_and_terminate})
    assert job.events('child')[0]['signal'] == signal.SIGTERM


def test_training_outside_the_main_thread_says_that_it_handles_no_signals(tmp_path):
    def drive(runner, train):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()

    job = Job(tmp_path)
    assert 'cannot handle signals' in job.launch(drive=drive).log
    job.assert_same_as_uninterrupted()


def test_workers_do_not_outlive_a_killed_trainer(tmp_path):
    launch = Job(tmp_path, workers=2, persistent=True).launch(at={15: 'SIGKILL'}, expect=-9)
    wait_for(lambda: not launch.survivors(), 10, 'the workers to exit')


def test_a_notebook_trains_on_after_ctrl_c_in_a_validation(tmp_path, loop):
    def drive(runner, train):
        with pytest.raises(SystemExit):
            train()
        job.options.at.clear()
        train()

    job = Job(tmp_path, loop=loop, at={('val', 24, 1): 'SIGINT'})
    job.launch(drive=drive)
    job.assert_same_as_uninterrupted()


class Chatty(toy.Samples):
    def __getitem__(self, index):
        print('loading', index, flush=True)
        return super().__getitem__(index)


def test_ctrl_c_saves_though_it_has_ended_the_tee(tmp_path):
    tees = []

    def pipe_into_tee():
        tees.append(subprocess.Popen(['tee', tmp_path / 'log'], stdin=subprocess.PIPE))
        for descriptor in (1, 2):
            os.dup2(tees[0].stdin.fileno(), descriptor)

    def press(runner):
        tees[0].send_signal(signal.SIGINT)  # it is the first to go
        tees[0].wait()
        os.kill(os.getpid(), signal.SIGINT)
        print('from a hook', flush=True)

    toy.Chatty = Chatty
    job = Job(tmp_path, dataset='harness.toy.Chatty', workers=1, accumulate=10)
    job.launch(before=pipe_into_tee, at={2: press}, expect=130)
    assert (job.status['state'], job.status['iter']) == ('suspended', 10)
    assert job.status['checkpoint'] == job.checkpoints[-1].name


@pytest.mark.slow
def test_ctrl_c_on_a_real_pipeline_gives_130(tmp_path):
    job = Job(tmp_path, epochs=1000)
    script = 'trap : INT; "$@" 2>&1 | tee log; exit ${PIPESTATUS[0]}'
    shell = subprocess.Popen(['bash', '-c', script, 'bash', sys.executable, *job.command()],
                             cwd=tmp_path, start_new_session=True, stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: len(job.steps) > 14, 200)
    finally:
        os.killpg(shell.pid, signal.SIGINT)
    assert shell.wait(120) == 130
    assert (job.status['state'], job.status['iter']) == ('suspended', len(job.steps))


def test_a_hangup_suspends_unless_it_was_ignored_at_launch(tmp_path):
    def hangups(disposition):
        return lambda: signal.signal(signal.SIGHUP, disposition)

    def close_the_terminal(runner):
        master, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        for descriptor in (1, 2):
            os.dup2(terminal, descriptor)
        os.close(master)  # the kernel sends SIGHUP, and writes fail from now on
        print('from a hook', flush=True)

    job = Job(tmp_path, before=hangups(signal.SIG_DFL))
    job.launch(at={5: 'group SIGHUP'}, workers=1, expect=75)
    assert (job.status['iter'], job.status['reason']) == (5, 'SIGHUP')
    job.launch(at={17: close_the_terminal}, expect=75)
    assert (job.status['iter'], job.status['reason']) == (17, 'SIGHUP')
    log = job.launch(at={20: 'group SIGHUP'}, workers=1, before=hangups(signal.SIG_IGN)).log
    assert 'SIGHUP' not in log
    job.assert_same_as_uninterrupted()


def test_a_float_for_save_every_counts_seconds_and_the_log_says_so(tmp_path):
    job = Job(tmp_path, epochs=1, hooks=[dict(type='AutoResumeHook', save_every=500.0, keep='2')])
    log = job.launch().log
    assert "save_every=500.0 is a float, so it counts seconds. Write 500 for iterations" in log
    assert 'saves every 8m20s' in log and 'keeping 2' in log
