"""A metric that is gated by a file can only finish if training goes on, or the job is stopped."""
import os
import signal
import time

import pytest

from harness import STACK, toy
from harness.jobs import wait_for
from harness.validating import (
    RESUME,
    SAFE,
    assert_metrics_have_ended,
    assert_same_as_without_the_hook,
    best_files,
    load,
    logged_scores,
    open_gates,
    plan,
    states,
    validating,
    without_the_hook,
)
from mm_trainhooks.validation import records

SAVER = dict(type='CheckpointSaver', metric='accuracy')
SCORED = [(12, 'scored'), (24, 'scored'), (36, 'scored')]
SETUPS = pytest.mark.parametrize('loop, ranks', [('epoch', 1), ('iter', 2)])


def predictions(job):
    return [each['iter'] for each in job.events('predicted')]


def noting_predictions():
    return {('val', iteration, 2): lambda runner, at=iteration: toy.record('predicted', iter=at)
            for iteration in (12, 24, 36)}


def send(launch, number):
    for pid in launch.pids:
        os.kill(pid, number)


def metric_began(job, iteration):
    return any(each['iter'] == iteration for each in job.events('metric'))


def once_the_metric_began(job, iteration, number):
    """Training does not wait for the metric's process, which on a busy machine starts late."""
    def stop(runner):
        wait_for(lambda: metric_began(job, iteration))
        os.kill(os.getpid(), number)
    return stop


def let_the_metric_finish(job, count):
    wait_for(lambda: len(job.events('metric')) == count)
    time.sleep(0.1)  # time that the hook saves
    open_gates()
    assert_metrics_have_ended(job)


@pytest.mark.long
@pytest.mark.parametrize('loop, ranks', [('epoch', 2), ('iter', 1)])
def test_training_goes_on_and_all_comes_out_as_on_stock(tmp_path, loop, ranks):
    """Without AutoResumeHook, so any random number that the check drew would show."""
    job = validating(tmp_path, dict(gated=[24]), [SAFE], loop=loop, ranks=ranks, ema=True)
    log = job.launch(at={30: lambda runner: let_the_metric_finish(job, 2)}).log
    assert_same_as_without_the_hook(job)
    assert states(job) == SCORED and 'The first batches of the validation work' in log
    assert not any(each['in_trainer'] for each in job.events('metric'))
    assert records.read(job.work_dir)[1].seconds_saved > 0


@SETUPS
@pytest.mark.slow
def test_a_sigterm_and_a_sigkill_during_the_metric_lose_nothing(tmp_path, loop, ranks):
    job = validating(tmp_path, None, [RESUME, SAFE, SAVER], loop=loop, ranks=ranks, ema=True)
    noting = noting_predictions()
    job.launch(env=plan(gated=[24]), at={**noting, 27: 'SIGTERM'}, expect=75)
    assert states(job) == [(12, 'scored'), (24, 'pending')]
    assert_metrics_have_ended(job)

    launch = job.start(env=plan(gated=[36], helper=[36]), at=noting)
    wait_for(lambda: metric_began(job, 36) and launch.log.partition(
        'Waiting for the scores of the validation after ' + (
            'epoch 3' if loop == 'epoch' else 'iteration 36'))[2].count('_inneriter_') >= 1
        and load(job.work_dir / 'latest_iter.pth')['meta']['iter'] == 36 and not load(
            job.work_dir / 'latest_iter.pth')['meta']['mm_trainhooks']['validation_pending'])
    send(launch, signal.SIGKILL)
    launch.wait(-signal.SIGKILL)
    assert_metrics_have_ended(job)

    launch = job.start(env=plan(gated=[36]), at=noting)  # all is trained, and a score is pending
    wait_for(lambda: 'Waiting for the scores' in launch.log)
    send(launch, signal.SIGTERM)
    launch.wait(75)
    assert job.status['state'] == 'suspended'

    log = job.launch(at=noting).log
    assert 'were kept, and are scored now' in log and 'first batches' not in log
    assert predictions(job) == [12, 24, 36] and states(job) == SCORED
    assert job.status['state'] == 'finished' and len(best_files(job)) == 2
    assert_same_as_without_the_hook(job)


@pytest.mark.slow
def test_scores_that_came_after_the_last_checkpoint_come_again(tmp_path):
    job = validating(tmp_path, None, [RESUME, SAFE, SAVER])
    job.launch(env=plan(gated=[24]), expect=75,
               at={27: once_the_metric_began(job, 24, signal.SIGTERM)})
    job.launch(env=plan(gated=[24]), expect=-signal.SIGKILL, at={
        29: lambda runner: let_the_metric_finish(job, 3), 33: 'SIGKILL'})
    assert states(job) == SCORED[:2]
    job.launch()
    assert [each['iter'] for each in job.events('metric')] == [12, 24, 24, 36]
    assert_same_as_without_the_hook(job)


@pytest.mark.slow
def test_a_stop_while_the_next_validation_waits_for_the_scores(tmp_path):
    job = validating(tmp_path, None, [RESUME, SAFE, SAVER], loop='iter')
    launch = job.start(env=plan(gated=[24]))
    wait_for(lambda: job.iterations[-1:] == [35] and 'after iteration 24.' in launch.log)
    send(launch, signal.SIGTERM)
    launch.wait(75)
    job.launch()
    assert states(job) == SCORED
    assert_same_as_without_the_hook(job)


def test_the_stacks_own_resume_finds_the_predictions_and_the_best_score(tmp_path):
    job = validating(tmp_path, None, [SAFE])
    job.launch(env=plan(gated=[24]), expect=-signal.SIGKILL,
               at={27: once_the_metric_began(job, 24, signal.SIGKILL)})
    job.launch(resume=True, epochs=2)  # nothing is left to train
    assert states(job) == SCORED[:2] and best_files(job) == best_files(without_the_hook(job))
    if STACK == 'engine':
        noted = load(job.work_dir / 'epoch_2.pth')['message_hub']['runtime_info']
        assert noted['best_score'] == job.result['best']


@pytest.mark.parametrize('loop, ranks', [('epoch', 2), *[('iter', 1)] * (STACK == 'legacy')])
@pytest.mark.slow
def test_training_waits_for_a_reader_and_a_stop_does_not(tmp_path, loop, ranks):
    reader = STACK == 'legacy'  # it has no plateau scheduler
    job = validating(tmp_path, dict(reader=reader), plateau=not reader, loop=loop, ranks=ranks)
    launch = job.start(env=plan(gated=[24], reader=reader), at=noting_predictions())
    wait_for(lambda: metric_began(job, 24))
    send(launch, signal.SIGTERM)
    assert launch.wait(75).log.count(
        f'because {"Recorder" if reader else "ReduceOnPlateauLR"} reads them') == 1
    assert job.iterations[-1] == 23 - (loop == 'iter')  # there the recorder comes after EvalHook
    job.launch(at=noting_predictions())
    assert predictions(job) == [12, 24, 36] and states(job) == SCORED
    assert_same_as_without_the_hook(job, reader=reader)


def test_a_hook_that_reads_the_scores_gets_them_at_once(tmp_path):
    job = validating(tmp_path, dict(reader=True))
    assert job.launch().log.count('because Recorder reads them') == 1
    assert job.events('validation') == without_the_hook(job, reader=True).events('validation')
    assert all(each['score'] for each in job.events('validation'))
    assert_same_as_without_the_hook(job, reader=True)


@pytest.mark.parametrize('reader', [False, True])
def test_a_killed_metric_is_tried_once_more_and_then_costs_its_score(tmp_path, reader):
    job = validating(tmp_path, dict(killed_once=[12], killed=[24], helper=[24], reader=reader))
    log = job.launch().log
    assert [each['iter'] for each in job.events('metric')] == [12, 12, 24, 24, 36]
    assert states(job) == [(12, 'scored'), (24, 'missing'), (36, 'scored')]
    assert 'lack of memory' in records.read(job.work_dir)[1].reason and 'Training goes on' in log
    stock = without_the_hook(job)
    assert logged_scores(job) == logged_scores(stock)[::2]
    assert job.result['weights'] == stock.result['weights']
    assert_metrics_have_ended(job)


@pytest.mark.slow
def test_a_metric_that_fails_in_a_fork_runs_in_the_trainer(tmp_path):
    job = validating(tmp_path, dict(needs_cuda=[12, 24, 36]), [SAFE], ranks=2, ema=True)
    log = job.launch().log
    assert [each['in_trainer'] for each in job.events('metric')] == [False, True, True, True]
    assert 'runs again in the trainer, because it raised RuntimeError' in log
    assert_same_as_without_the_hook(job)


@pytest.mark.slow
def test_a_metric_that_raises_ends_the_run_as_on_stock_and_its_predictions_are_kept(tmp_path):
    job = validating(tmp_path, epochs=2)
    job.launch(env=plan(raises=[24]), expect=1)
    job.launch()
    assert_same_as_without_the_hook(job)
