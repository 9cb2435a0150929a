"""Each of these ends a stock run for good."""
import os
import signal
from datetime import timedelta

import pytest
import torch.distributed as dist

from harness import STACK, main
from harness.troubles import finish, incidents
from harness.validating import (
    KEY,
    RESUME,
    SAFE,
    assert_same_as_without_the_hook,
    drive,
    logged_scores,
    open_gates,
    plan,
    states,
    validating,
    without_the_hook,
)

REMEMBERING = 'harness.validating.Remembering'
RECOVERY = dict(type='RecoveryHook')


def test_a_prediction_that_raises_on_one_rank_fails_at_the_start(tmp_path):
    job = validating(tmp_path, dict(broken=True), net=REMEMBERING, ranks=2)
    log = job.launch(expect=1).log
    assert 'fails on its first batches on rank 1' in log and "KeyError: 'lidar2img'" in log
    assert 'precheck=0' in log and job.iterations == [0]


@pytest.mark.long
def test_the_check_leaves_no_trace_and_lets_a_model_take_its_first_step(tmp_path):
    job = validating(tmp_path, dict(needs_a_step=True), [SAFE], net=REMEMBERING, epochs=2,
                     workers=1, persistent=True)
    log = job.launch().log
    assert 'is repeated after one iteration' in log and 'validation work' in log
    assert_same_as_without_the_hook(job)


@pytest.mark.slow
def test_a_validation_that_fails_again_costs_its_score_and_so_does_a_metric(tmp_path):
    def run_out_of_memory(runner):
        raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')

    job = validating(tmp_path, dict(raises=[36]), [RESUME, SAFE, RECOVERY], ranks=2, on_rank=1,
                     at={('val', 24, 2): run_out_of_memory})
    assert len(finish(job)) == 3
    assert incidents(job) == [('metric', [(at, at)], 'no score') for at in (24, 36)]
    assert states(job) == [(12, 'scored'), (24, 'missing'), (36, 'missing')]
    stock = without_the_hook(validating(tmp_path / 'stock', ranks=2))
    assert logged_scores(job) == logged_scores(stock)[:1]
    assert job.result['weights'] == stock.result['weights']


@pytest.mark.slow
def test_a_validation_that_keeps_killing_the_trainer_is_skipped(tmp_path):
    job = validating(tmp_path, None, [RESUME, RECOVERY], loop='iter', epochs=2,
                     at={('val', 12, 1): lambda runner: os.kill(os.getpid(), signal.SIGKILL)})
    assert len(finish(job)) in (4, 5)  # a kill may come before the checkpoint is written
    assert incidents(job) == [('metric', [(12, 12)], 'no score')]
    assert [each['iter'] for each in job.events('metric')] == [24]


def evaluate_by_itself(runner, train):
    """The metric has to run in the trainer, and is collected through files, as on stock."""
    if STACK == 'engine':
        from mmengine.evaluator import BaseMetric
        main.stack.ToyMetric.evaluate = lambda self, size: BaseMetric.evaluate(self, size)
    else:
        from mmcv.engine import collect_results_cpu
        hook = runner.hooks[[hasattr(each, 'test_fn') for each in runner.hooks].index(True)]
        hook.__class__ = type('OwnHook', (type(hook),), {
            'evaluate': lambda self, *args: main.stack.DistEvalHook.evaluate(self, *args)})
        hook.test_fn = lambda model, loader, tmpdir, gpu_collect: collect_results_cpu(
            [0.5] * 10, 20, tmpdir)
        runner.work_dir = 'relative' if runner.rank else runner.work_dir
    drive(runner, train)


@pytest.mark.slow
def test_ranks_in_folders_of_their_own_outwait_the_groups_timeout(tmp_path):
    def meet_again_with_a_short_timeout():
        rank = dist.get_rank()
        (tmp_path / f'node_{rank}').mkdir()
        os.chdir(tmp_path / f'node_{rank}')
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group('gloo', f'file://{tmp_path}/meeting', rank=rank, world_size=2,
                                timeout=timedelta(seconds=8))

    job = validating(tmp_path, dict(slow=[12], seconds=9), ranks=2, epochs=2,
                     before=meet_again_with_a_short_timeout, drive=evaluate_by_itself)
    assert job.launch().log.count('The metrics run in the trainer') == 1
    assert [row[KEY.replace('accuracy', 'samples')] for row in logged_scores(job)] == [20, 20]
    assert not list(tmp_path.glob('node_*/*'))


@pytest.mark.slow
def test_the_watchdog_gives_the_last_metric_the_time_of_a_validation(tmp_path):
    watchdog = dict(type='HangWatchdogHook', timeout='4s')
    job = validating(tmp_path, dict(slow=[12], seconds=5), [SAFE, watchdog], epochs=1)
    job.launch()
    assert states(job) == [(12, 'scored')]


@pytest.mark.parametrize('background', [True, False])
def test_a_misspelt_save_best_is_named_and_loses_no_training(tmp_path, background):
    def misspell(runner, train):
        for hook in runner.hooks:
            if getattr(hook, 'save_best', None):
                hook.key_indicator, hook.key_indicators = 'acuracy', ['acuracy']
        drive(runner, train)

    job = validating(tmp_path, None, [{**SAFE, 'background': background}], drive=misspell, epochs=2)
    log = job.launch().log
    assert "save_best='acuracy' is not among the scores" in log and f'are: {KEY}, ' in log
    assert len(logged_scores(job)) == 2 and job.result['iter'] == 24
    assert {each['in_trainer'] for each in job.events('metric')} == {not background}


@pytest.mark.parametrize('ending', ['exit', 'cancel'])
@pytest.mark.slow
def test_a_run_that_ends_early_still_gets_its_pending_score(tmp_path, ending):
    def end(runner):
        open_gates()
        if ending == 'exit':
            raise SystemExit
        runner.should_stop = True

    job = validating(tmp_path)
    job.launch(env=plan(gated=[12]), at={14: end})
    assert states(job) == [(12, 'scored')] and len(logged_scores(job)) == 1
    assert len(list(job.work_dir.glob('best_*.pth'))) == 1


def test_the_check_leaves_no_trace_on_a_gpu(tmp_path, gpu):
    job = validating(tmp_path, None, [SAFE], device=gpu, epochs=1)
    assert 'The first batches of the validation work' in job.launch().log
    assert_same_as_without_the_hook(job)
