import re
import threading
import time

import pytest

from harness import STACK, Job, toy


def step_of(runner):
    return runner.step if STACK == 'engine' else lambda: runner.step(*runner.toy_arguments)


@pytest.mark.parametrize('options', [dict(cancel_runner=True, hooks=[]), {}],
                         ids=['cancel runner', 'stock runner'])
def test_cancel_ends_properly_after_that_iteration(tmp_path, loop, options):
    job = Job(tmp_path, loop=loop, **options)
    job.launch(at={17: 'cancel'})
    assert job.iterations == list(range(17))
    assert job.result['iter'] == 17
    assert job.stages[-2:] == [('after_train_epoch', 17), ('end', 17)]
    assert (job.status['state'], job.status['iter']) == ('cancelled', 17)
    assert job.status['checkpoint'].startswith('iter_0000000017_')
    assert not (job.work_dir / 'epoch_2.pth').exists()


@pytest.mark.long
def test_a_cancelled_run_stays_cancelled_until_it_is_named(tmp_path, loop):
    job = Job(tmp_path, loop=loop, ema=True)
    job.launch(at={17: 'cancel'})
    assert 'already cancelled' in job.launch().log
    assert (len(job.steps), job.status['state']) == (17, 'cancelled')
    job.launch(resume=job.checkpoints[-1], at={20: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()


def test_another_thread_stops_training(tmp_path, loop):
    def from_a_thread(runner):
        thread = threading.Thread(target=runner.stop)
        thread.start()
        thread.join()

    job = Job(tmp_path, loop=loop, cancel_runner=True, hooks=[])
    job.launch(at={7: from_a_thread})
    assert len(job.steps) == 7


def test_cancel_during_validation_lets_it_finish(tmp_path, loop):
    job = Job(tmp_path, loop=loop, cancel_runner=True)
    job.launch(at={('val', 12, 0): 'cancel'})
    assert (len(job.steps), len(job.events('validation'))) == (12, 1)
    assert job.status['state'] == 'cancelled'


def test_ctrl_c_saves_first_and_stock_resume_goes_on(tmp_path, loop):
    job = Job(tmp_path, loop=loop, cancel_runner=True, hooks=[])
    job.launch(at={17: 'SIGINT'}, expect=130)
    job.launch(resume=True)
    assert ([step['indices'] for step in job.steps]
            == [step['indices'] for step in job.uninterrupted().steps])


@pytest.mark.parametrize('steps', [17, 36])
def test_step_trains_one_iteration_and_train_does_the_rest(tmp_path, loop, steps):
    def drive(runner, train):
        for number in range(steps):
            assert float(step_of(runner)()['loss'].detach()) > 0
            assert runner.iter == number + 1
        if steps == 36:
            assert step_of(runner)() is None
        else:
            train()

    job = Job(tmp_path, loop=loop, cancel_runner=True, ema=True, workers=steps % 2)
    job.launch(drive=drive)
    job.assert_same_as_uninterrupted(cancel_runner=False, workers=0)
    assert job.stages == job.uninterrupted(cancel_runner=False, workers=0).stages
    assert job.status['state'] == 'finished'


def test_between_steps_signals_are_the_callers(tmp_path):
    def drive(runner, train):
        step_of(runner)()
        toy.act(job.options, 'between', runner)
        time.sleep(5)

    job = Job(tmp_path, cancel_runner=True, at={'between': 'SIGINT'})
    assert 'KeyboardInterrupt' in job.launch(drive=drive, expect=1).log


def test_no_sleeps(tmp_path, loop):
    def forbid_sleep():
        def sleep(seconds):
            raise AssertionError('slept')

        time.sleep = sleep
        if STACK == 'legacy':
            from mmcv.runner import epoch_based_runner, iter_based_runner
            epoch_based_runner.time = iter_based_runner.time = time

    job = Job(tmp_path, loop=loop, cancel_runner=True, hooks=[], sampler='finite')
    job.launch(before=forbid_sleep)
    assert len(job.steps) == 36


def test_a_runner_with_cancel_carries_no_more_than_a_stock_one(tmp_path):
    def carried(log):
        return re.findall('also carry .*', log)

    job = Job(tmp_path / 'cancel', cancel_runner=True)
    log = job.launch(at={17: 'SIGTERM'}, expect=75).log
    assert carried(log) == carried(Job(tmp_path).launch(at={17: 'SIGTERM'}, expect=75).log)
    assert 'Not bit-exact' not in log + job.launch().log
    job.assert_same_as_uninterrupted()
