"""Interrupted equals uninterrupted: samples, noise, batch_idx, LR, momentum, scores, weights."""
import random

import pytest

from harness import STACK, Job


def stop_and_finish(job, *stops, signal='SIGTERM'):
    for stop in stops:
        job.launch(at={stop: signal}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.parametrize('stop', [1, 13, 17, 24, 35])
def test_one_stop(tmp_path, loop, stop):
    job = Job(tmp_path, loop=loop)
    job.launch(at={stop: 'SIGTERM'}, expect=75)
    assert job.iterations == list(range(stop))
    job.launch()
    job.assert_same_as_uninterrupted()
    assert job.iterations == list(range(36))


def test_stop_after_the_last_iteration_leaves_the_last_validation(tmp_path, loop):
    stop_and_finish(Job(tmp_path, loop=loop), 36)


def test_several_stops_in_a_row(tmp_path, loop):
    stop_and_finish(Job(tmp_path, loop=loop), 11, 12, 13, 14, 30)


def test_stop_in_an_end_of_epoch_hook(tmp_path):
    stop_and_finish(Job(tmp_path, validate=False), ('after_train_epoch', 12))


def test_stop_during_validation_redoes_it(tmp_path, loop):
    job = Job(tmp_path, loop=loop, ema=True, plateau=STACK == 'engine')
    for iteration, batch in ((12, 0), (12, 1), (24, 2), (36, 1)):
        job.launch(at={('val', iteration, batch): 'SIGTERM'}, expect=75)
        assert len(job.steps) == iteration
        assert len(job.events('validation')) == iteration // 12 - 1
    job.launch()
    job.assert_same_as_uninterrupted()
    assert job.result['best'] is not None
    assert ([path.name for path in job.work_dir.glob('best_*')]
            == [path.name for path in job.uninterrupted().work_dir.glob('best_*')])


@pytest.mark.long
@pytest.mark.parametrize('persistent', [False, True])
def test_workers(tmp_path, loop, persistent):
    job = Job(tmp_path, loop=loop, workers=2, persistent=persistent)
    for stop in (17, ('val', 24, 1)):
        launch = job.launch(at={stop: 'group SIGTERM'}, expect=75)
        assert 'Traceback' not in launch.log
    job.launch()
    job.assert_same_as_uninterrupted(workers=0, persistent=False)


@pytest.mark.slow
@pytest.mark.parametrize('loop, persistent', [('epoch', True), ('iter', False)])
def test_spawned_workers(tmp_path, loop, persistent):
    job = Job(tmp_path, loop=loop, validate=False, epochs=2, workers=1, start_method='spawn',
              persistent=persistent)
    job.launch(at={17: 'group SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(workers=0, persistent=False, start_method='fork')


def test_worker_count_may_change(tmp_path, loop):
    job = Job(tmp_path, loop=loop)
    job.launch(at={5: 'SIGTERM'}, workers=2, expect=75)
    job.launch(at={17: 'SIGTERM'}, workers=0, expect=75)
    job.launch(workers=3)
    job.assert_same_as_uninterrupted()


@pytest.mark.long
@pytest.mark.parametrize('sampler',
                         ['grouping', 'Remembering', 'Saving', 'DrawingLazily', 'SlicingSamples'])
def test_samplers(tmp_path, loop, sampler):
    job = Job(tmp_path, loop=loop, sampler=sampler)
    job.launch(at={17: 'SIGTERM'}, workers=2, expect=75)
    job.launch(at={('val', 24, 0): 'SIGTERM'}, expect=75)
    assert 'Not bit-exact' not in job.launch().log
    job.assert_same_as_uninterrupted()


def test_finite_sampler_under_the_iteration_loop(tmp_path):
    stop_and_finish(Job(tmp_path, loop='iter', sampler='finite', samples=40), 10, 11, 25)


def test_accumulation_across_the_end_of_an_epoch(tmp_path, loop):
    job = Job(tmp_path, loop=loop, accumulate=5)
    job.launch(at={11: 'SIGTERM'}, expect=75)
    assert job.status['iter'] == 15
    job.launch(at={('val', 24, 1): 'SIGTERM'}, expect=75)
    assert job.status['iter'] == 25
    job.launch()
    job.assert_same_as_uninterrupted()


def test_ema(tmp_path, loop):
    stop_and_finish(Job(tmp_path, loop=loop, ema=True), 5, 12, 17)


def test_no_seed(tmp_path, loop):
    dataset = 'harness.toy.DrawnWhenBuilt' if STACK == 'engine' else 'harness.toy.Balanced'
    job = Job(tmp_path, loop=loop, seed=None, dataset=dataset)
    first = job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch(at={30: 'SIGTERM'}, expect=75)
    job.launch()
    seed = int(first.log.split('from seed ')[1].split('.')[0])
    job.assert_same_as_uninterrupted(seed=seed)


def test_no_skipped_sample_is_loaded(tmp_path, loop):
    job = Job(tmp_path, loop=loop)
    job.launch(at={29: 'SIGTERM'}, expect=75)
    job.forget_events()
    job.launch()
    assert ([event['index'] for event in job.events('load')]
            == [index for step in job.steps for index in step['indices']])


@pytest.mark.long
def test_kill_falls_back_on_the_last_periodic_save(tmp_path, loop):
    job = Job(tmp_path, loop=loop, ema=True, hooks=[dict(type='AutoResumeHook', save_every=5)])
    job.launch(at={22: 'SIGKILL'}, expect=-9)
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)
    assert 36 < len(job.steps) <= 36 + 7


@pytest.mark.long
@pytest.mark.parametrize('case', range(8))
def test_random_options_and_stops(tmp_path, case):
    draw = random.Random(case)
    workers = draw.choice([0, 0, 2])
    job = Job(tmp_path, loop=draw.choice(['epoch', 'iter']), seed=draw.randrange(1000),
              sampler=draw.choice([None, 'finite', 'grouping', 'Remembering']),
              accumulate=draw.choice([1, 1, 2, 5]), ema=draw.random() < 0.5,
              clip=draw.random() < 0.5, validate=draw.random() < 0.7,
              cancel_runner=draw.random() < 0.3, stock_checkpoints=draw.choice(['epoch', 7, None]),
              hooks=[dict(type='AutoResumeHook', save_every=draw.choice([3, '15m']))])
    for stop in sorted(draw.sample(range(1, 30, 5), 2)):
        job.launch(at={stop + draw.randrange(4) * (job.options.accumulate < 5): 'group '
                       + draw.choice(['SIGTERM', 'SIGUSR1', 'SIGUSR2'])},
                   workers=workers, persistent=bool(workers) and draw.random() < 0.5, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()
