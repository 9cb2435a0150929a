"""What only MMEngine has: loops, `val` and `test`, early stopping, FlexibleRunner."""
import itertools
import os
import signal

import pytest
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import LOOPS, MODELS, OPTIM_WRAPPERS, RUNNERS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, FlexibleRunner, Runner

import mm_trainhooks
from harness import Job, engine_job, toy


def loop_of(name, **arguments):
    return {'train_cfg': dict(_delete_=True, type=name, **arguments)}


@LOOPS.register_module()
class DecayingLoop(EpochBasedTrainLoop):
    """Does work of its own after the stock iteration, and by the batch's index."""

    def run_iter(self, idx, data_batch):
        super().run_iter(idx, data_batch)
        self.runner.model.net.head.weight.data.mul_(1 - 0.01 * idx)


@LOOPS.register_module()
class LookAheadLoop(EpochBasedTrainLoop):
    def run_epoch(self):
        self.runner.call_hook('before_train_epoch')
        for idx, batch in enumerate(list(self.dataloader)):
            self.run_iter(idx, batch)


@LOOPS.register_module()
class ForeignLoop(BaseLoop):
    max_epochs = max_iters = 3
    iter = epoch = 0

    def run(self):
        raise AssertionError('trained')


@RUNNERS.register_module()
class RunnerWithExtras(Runner):
    def save_checkpoint(self, *args, meta=None, **kwargs):
        super().save_checkpoint(*args, meta={**(meta or {}), 'extra': self.iter}, **kwargs)

    def load_checkpoint(self, *args, **kwargs):
        checkpoint = super().load_checkpoint(*args, **kwargs)
        toy.record('extra', value=checkpoint['meta']['extra'])
        return checkpoint


def test_subclasses_of_the_loop_and_the_runner_keep_their_behaviour(tmp_path):
    job = Job(tmp_path, config={**loop_of('DecayingLoop', max_epochs=3),
                                'runner_type': 'RunnerWithExtras'})
    job.assert_exact_over(17)
    assert job.events('extra')[0]['value'] == 17
    assert job.result != job.uninterrupted(config={}).result


@pytest.mark.parametrize('config, cause', [
    (loop_of('LookAheadLoop', max_epochs=3), 'LookAheadLoop: it takes more than one batch'),
    (loop_of('ForeignLoop'), 'ForeignLoop: it is no subclass')])
def test_a_loop_that_cannot_be_followed_is_refused_by_name(tmp_path, config, cause):
    job = Job(tmp_path, config=config)
    assert cause in job.launch(expect=1).log
    assert not job.steps


def test_flexible_runner_is_refused_by_name(tmp_path):
    def drive(runner, train):
        FlexibleRunner.from_cfg(runner.cfg).train()

    job = Job(tmp_path, config=dict(experiment_name='flexible', env_cfg={}))
    assert 'does not support FlexibleRunner' in job.launch(drive=drive, expect=1).log
    assert not job.steps


def test_a_runner_of_the_wrong_kind_names_the_right_one(tmp_path):
    job = Job(tmp_path, loop='iter', config=dict(runner_type='EpochRunnerWithCancel'))
    assert "use runner_type='IterBasedRunnerWithCancel'" in job.launch(expect=1).log


@pytest.mark.parametrize('config', [loop_of('EpochBasedTrainLoopWithCancel', max_epochs=3),
                                    loop_of('mm_trainhooks.IterBasedTrainLoopWithCancel',
                                            max_iters=36)])
def test_stop_training_ends_our_loops_after_that_iteration(tmp_path, config):
    job = Job(tmp_path, hooks=[], config=config)
    job.launch(at={17: lambda runner: setattr(runner.train_loop, 'stop_training', True)})
    assert (len(job.steps), job.status['state'], job.stages[-1]) == (17, 'cancelled', ('end', 17))


def test_stop_training_still_ends_the_stock_loop_with_the_epoch_across_a_stop(tmp_path):
    job = Job(tmp_path)
    job.launch(at={14: lambda runner: setattr(runner.train_loop, 'stop_training', True),
                   17: 'SIGTERM'}, expect=75)
    job.launch()
    assert (len(job.steps), job.status['state']) == (24, 'cancelled')


@pytest.mark.long
@pytest.mark.parametrize('cancel_runner', [False, True])
def test_early_stopping_keeps_its_patience(tmp_path, loop, cancel_runner):
    job = Job(tmp_path, loop=loop, epochs=9, cancel_runner=cancel_runner, hooks=[
        dict(type='EarlyStoppingHook', monitor='toy/accuracy', min_delta=5, patience=2),
        dict(type='AutoResumeHook')])
    job.assert_exact_over(17, 30, ('val', 36, 0))
    assert (len(job.steps), job.status['state']) == (36, 'cancelled')
    assert 'already cancelled' in job.launch().log


def test_a_stock_file_from_inside_a_validation_ranks_below_an_older_one_of_ours(tmp_path):
    """`save_best` writes `epoch_2.pth` again before EarlyStoppingHook has counted that score."""
    job = Job(tmp_path, epochs=9, hooks=[
        dict(type='EarlyStoppingHook', monitor='toy/accuracy', min_delta=5, patience=2),
        dict(type='AutoResumeHook')])
    job.launch(at={27: 'SIGKILL'}, expect=-9)
    for path in job.checkpoints[1:]:  # as if the kill had come before ours was written
        path.unlink()
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)


def test_val_loads_what_it_was_told_to_and_dies_on_sigterm(tmp_path):
    """`epoch_1.pth` is a stock file, which stock MMEngine cannot load from torch 2.6 on."""
    def drive(runner, train):
        runner.val()
        os.kill(os.getpid(), signal.SIGTERM)

    job = Job(tmp_path)
    job.launch()
    status = job.status
    job.options.stock_checkpoints = None  # its save_best fails outside training
    hooks = [dict(type='AutoResumeHook'), dict(type='CheckpointLoader', keywords='net',
                                               replacement='other')]
    job.launch(load_from=str(job.work_dir / 'epoch_1.pth'), hooks=hooks, drive=drive, expect=-15)
    scores = [event['score'] for event in job.events('validation')]
    assert abs(scores[3] - scores[0]) < abs(scores[2] - scores[0]) / 5  # its noise is another
    assert job.status == status
    job.launch(at={('val', 0, 1): 'SIGTERM'}, drive=drive, expect=-15)
    assert len(job.events('validation')) == 4


def test_stock_resume_reads_our_checkpoint(tmp_path):
    job = Job(tmp_path)
    job.launch(at={('val', 12, 0): 'SIGTERM'}, expect=75)
    job.launch(hooks=[], resume=True)
    assert job.iterations == list(range(36))


def test_one_cycle_schedule_in_our_files_and_in_stock_ones(tmp_path):
    job = Job(tmp_path, config=dict(param_scheduler=[
        dict(type='OneCycleLR', eta_max=0.1, total_steps=36, by_epoch=False)]))
    job.assert_exact_over(17)
    job.forget_events()
    job.launch(resume=job.work_dir / 'epoch_1.pth')
    assert job.steps == job.uninterrupted().steps[12:]


def test_extending_a_schedule_keeps_the_reductions_of_a_plateau(tmp_path):
    job = Job(tmp_path, plateau=True, config=dict(param_scheduler=[
        dict(type='ReduceOnPlateauLR', monitor='toy/accuracy', rule='greater', patience=0,
             threshold=10, factor=0.5)]))
    job.launch()
    job.launch(epochs=5)
    assert [step['lr'] for step in job.steps[::12]] == [0.05, 0.05, 0.025, 0.025, 0.0125]


def test_logged_means_carry_on_across_a_stop(tmp_path):
    def means(log):
        return [line.split('loss: ')[1] for line in log.splitlines() if 'Epoch(train)' in line]

    job = Job(tmp_path / 'stopped')
    stopped = job.launch(at={17: 'SIGTERM'}, expect=75).log + job.launch().log
    assert means(stopped) == means(Job(tmp_path / 'straight').launch().log)


@OPTIM_WRAPPERS.register_module()
class ScaledOnCpu(OPTIM_WRAPPERS.get('AmpOptimWrapper')):
    """The stock wrapper with torch's CPU scaler: its constructor insists on an accelerator."""

    def __init__(self, **arguments):
        OptimWrapper.__init__(self, **arguments)
        self._scale_update_param, self.cast_dtype = None, torch.bfloat16
        self.loss_scaler = torch.amp.GradScaler('cpu', growth_interval=5)


@pytest.mark.skipif(torch.__version__ < '2.3', reason='torch has no scaler for the CPU yet')
def test_the_amp_scaler_comes_back(tmp_path):
    job = Job(tmp_path, config={'optim_wrapper.type': 'ScaledOnCpu'})
    job.assert_exact_over(17)
    scaler = torch.load(job.checkpoints[-1])['optimizer']['loss_scaler']
    assert (scaler['scale'], scaler['_growth_tracker']) == (65536 * 2**7, 1)


@MODELS.register_module()
class TwoOptimizers(engine_job.ToyModel):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            loss = self(**data, mode='loss')['loss_cls']
            loss.backward(inputs=wrapper.optimizer.param_groups[0]['params'])
            wrapper.update_params(loss.detach().requires_grad_())
        return {'loss': loss}


def two_optimizers(runner, train):
    runner.optim_wrapper = OptimWrapperDict(**{
        name: OptimWrapper(torch.optim.SGD(part.parameters(), 0.05, 0.9), accumulative_counts=n)
        for n, (name, part) in enumerate(runner.model.net.named_children(), 2)})
    train()


def test_several_optimizers_that_accumulate_differently(tmp_path):
    job = Job(tmp_path, config={'model.type': 'TwoOptimizers'}, drive=two_optimizers)
    job.launch(at={14: 'SIGTERM'}, expect=75)
    assert job.status['iter'] == 18
    job.launch()
    job.assert_same_as_uninterrupted(drive=two_optimizers)


@pytest.mark.parametrize('shuffle', [True, False])
@pytest.mark.parametrize('rank', [0, 2])
def test_our_samplers_give_the_stock_order(monkeypatch, rank, shuffle):
    monkeypatch.setattr('mmengine.dataset.sampler.get_dist_info', lambda: (rank, 3))
    monkeypatch.setattr('mm_trainhooks.data.samplers.rank_and_size', lambda: (rank, 3))
    data = range(22)
    for round_up in (True, False):
        pair = [kind(data, shuffle, 5, round_up)
                for kind in (mm_trainhooks.SkipIterationSampler, DefaultSampler)]
        for sampler in pair:
            sampler.set_epoch(2)
        assert (list(pair[0]), len(pair[0])) == (list(pair[1]), len(pair[1]))
    ours, stock = (list(itertools.islice(kind(data, shuffle, 5), 50))
                   for kind in (mm_trainhooks.InfiniteSkipIterationSampler, InfiniteSampler))
    assert ours == stock


def test_our_samplers_in_a_config(tmp_path, loop):
    name = 'SkipIterationSampler' if loop == 'epoch' else 'InfiniteSkipIterationSampler'
    job = Job(tmp_path, loop=loop, sampler=dict(
        sampler=dict(type=name),
        batch_sampler=dict(type='mm_trainhooks.SkipIterationBatchSampler')))
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(sampler=None)


@pytest.mark.cuda
@pytest.mark.parametrize('amp', [False, True])
def test_exact_resume_on_a_gpu(tmp_path, loop, amp):
    config = {'randomness.deterministic': True, 'train_dataloader.pin_memory': True,
              **({'optim_wrapper.type': 'AmpOptimWrapper'} if amp else {})}
    os.environ.setdefault('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
    job = Job(tmp_path, loop=loop, device='cuda', workers=2, ema=True, config=config)
    job.assert_exact_over(17, ('val', 24, 1))


@pytest.mark.parametrize('change, cause', [
    ({'optim_wrapper.optimizer.type': 'RMSprop'}, 'an optimizer of another type'),
    ({'optim_wrapper.paramwise_cfg': dict(bias_lr_mult=2)}, 'this one has 6 in 6')])
def test_an_optimizer_that_cannot_take_the_saved_state_is_refused(tmp_path, change, cause):
    job = Job(tmp_path)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    assert cause in job.launch(config=change, expect=1).log


def test_val_after_a_run_that_was_already_finished(tmp_path):
    def drive(runner, train):
        train()
        runner.message_hub.update_info('best_score', 0)
        runner.val()

    job = Job(tmp_path)
    job.launch()
    assert 'The best checkpoint with' in job.launch(drive=drive).log
