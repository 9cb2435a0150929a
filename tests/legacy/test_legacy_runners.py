"""What only MMCV 1.x has: workflows, EvalHook, the fp16 hook, and other tools' files."""
import numpy as np
import pytest
import torch
from mmcv.runner import HOOKS, RUNNERS, EpochBasedRunner, Fp16OptimizerHook

from harness import Job, legacy_job, on_gpu, troubles


@pytest.mark.parametrize('ranks', [1, 2], ids=['GroupSampler', 'DistributedGroupSampler'])
def test_mmdets_group_samplers(tmp_path, ranks):
    assert legacy_job.mmdet_samplers
    job = Job(tmp_path, sampler='mmdet', ranks=ranks, samples=48 * ranks)
    job.assert_exact_over(5, 17)


class InSequences:
    """An endless batch sampler in which each slot walks through scenes, as StreamPETR's does."""

    def __init__(self, dataset, seed):
        self.sampler = self
        self.size, self.slots = len(dataset), [[] for _ in range(4)]

    def __len__(self):
        return self.size

    def __iter__(self):
        while True:
            for slot in self.slots:
                if not slot:
                    start = np.random.randint(self.size - 6)
                    slot += range(start, start + np.random.randint(2, 6))
            yield [slot.pop(0) for slot in self.slots]


def in_sequences(dataset, seed):
    return dict(batch_sampler=InSequences(dataset, seed))


def test_a_stateful_endless_batch_sampler(tmp_path):
    job = Job(tmp_path, loop='iter', sampler=in_sequences)
    job.launch(at={5: 'SIGTERM'}, workers=2, expect=75)
    job.assert_exact_over(17)


@RUNNERS.register_module()
class VideoRunner(EpochBasedRunner):
    def run_iter(self, data_batch, train_mode, **kwargs):
        self.model.module.net.head.weight.data.mul_(1 - 0.01 * self.inner_iter)
        super().run_iter(data_batch, train_mode, **kwargs)


def test_a_projects_subclass_of_the_runner(tmp_path):
    job = Job(tmp_path, config=dict(runner=dict(type='VideoRunner', max_epochs=3)))
    job.assert_exact_over(17)


def test_rates_set_once_an_epoch_with_warm_up(tmp_path):
    job = Job(tmp_path, config=dict(
        lr_config=dict(policy='step', step=[1, 2], warmup='exp', warmup_iters=2,
                       warmup_by_epoch=True),
        momentum_config=dict(policy='step', step=[1], gamma=0.9)))
    job.assert_exact_over(5, 17, 30)


def test_hooks_that_come_after_the_evaluation(tmp_path, loop):
    job = Job(tmp_path, loop=loop, config=dict(evaluation_priority=45, evaluation=dict(start=1)),
              ema=True, hooks=[dict(type='AutoResumeHook', priority='LOWEST')])
    last = 12 if loop == 'epoch' else 13
    job.assert_exact_over(('val', last, 1), 17)


def test_a_row_of_training_that_is_logged_after_the_evaluation(tmp_path):
    """The logger divides by the iterations of this launch, and a resume has trained none yet."""
    def use_its_hook():
        class EvalHook(legacy_job.EvalHook):
            def after_train_iter(self, runner):
                if self._should_evaluate(runner):
                    self._do_evaluate(runner)

        legacy_job.EvalHook = EvalHook

    job = Job(tmp_path, loop='iter', before=use_its_hook, config=dict(evaluation_priority='NORMAL'))
    job.launch(at={('val', 12, 1): 'SIGTERM'}, expect=75)
    logs = job.launch(at={17: 'SIGTERM'}, expect=75).log + job.launch().log
    job.assert_same_as_uninterrupted(before=use_its_hook)
    assert 'start_iter' not in logs  # each launch has its own, so it is not carried


@pytest.mark.parametrize('cancel_runner', [False, True])
def test_a_workflow_keeps_its_rhythm(tmp_path, cancel_runner):
    job = Job(tmp_path, epochs=5, workflow=[('train', 2), ('val', 1)], cancel_runner=cancel_runner)
    job.assert_exact_over(17, ('val', 24, 1), 25, 40)
    assert job.stages == job.uninterrupted().stages
    assert [count for name, count in job.stages if name == 'after_val_epoch'] == [24, 48, 60]


@pytest.mark.parametrize('cancel_runner', [False, True])
def test_an_iteration_based_workflow_keeps_its_rhythm(tmp_path, cancel_runner):
    job = Job(tmp_path, loop='iter', workflow=[('train', 10), ('val', 2)],
              cancel_runner=cancel_runner)
    job.assert_exact_over(7, 10, 25)
    assert [event['iter'] for event in job.events('val_step')] == [10, 10, 20, 20, 30, 30, 36, 36]


def test_step_follows_the_workflow(tmp_path, loop):
    def drive(runner, train):
        while runner.step(*runner.toy_arguments) is not None:
            pass

    job = Job(tmp_path, loop=loop, cancel_runner=True,
              workflow=[('train', 2 if loop == 'epoch' else 10), ('val', 1)])
    job.launch(drive=drive)
    job.assert_same_as_uninterrupted()
    assert job.events('val_step') == job.uninterrupted().events('val_step')


class StandInScaler:
    """torch's GradScaler switches itself off without a GPU. This one scales, and keeps state."""

    def __init__(self):
        self.state = {'scale': 3.0}

    def scale(self, loss):
        return loss * self.state['scale']

    def unscale_(self, optimizer):
        for parameter in optimizer.param_groups[0]['params']:
            parameter.grad /= self.state['scale']

    def step(self, optimizer):
        optimizer.step()

    def update(self, _):
        self.state = {'scale': self.state['scale'] + 2}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@HOOKS.register_module()
class Fp16OnCpu(Fp16OptimizerHook):
    def __init__(self):
        super().__init__()
        self.loss_scaler = StandInScaler()


def test_the_fp16_scaler_comes_back(tmp_path, loop):
    job = Job(tmp_path, loop=loop, ema=True, config=dict(optimizer_config=dict(type='Fp16OnCpu')))
    job.assert_exact_over(17)
    assert torch.load(job.checkpoints[-1])['meta']['fp16']['loss_scaler'] == {'scale': 3 + 2 * 36}


@pytest.mark.cuda
def test_exact_resume_with_fp16_on_a_gpu(tmp_path, loop):
    on_gpu.resumes_exactly(Job(tmp_path, loop=loop, device='cuda', config=dict(
        optimizer_config=dict(type='Fp16OptimizerHook', loss_scale='dynamic'))), 17)


@pytest.mark.parametrize('named', [False, True])
def test_other_tools_files_count_one_low(tmp_path, loop, named):
    name = 'iter_0000000017_epoch_0001_inneriter_00000005.pth'

    def save_as_they_do(runner):
        from mmcv.runner import save_checkpoint
        save_checkpoint(runner.model, str(job.work_dir / name), runner.optimizer, meta=dict(
            epoch=runner.epoch, iter=runner.iter, inner_iter=runner.inner_iter))
        (job.work_dir / 'latest_iter.pth').symlink_to(name)

    job = Job(tmp_path, loop=loop)
    job.launch(hooks=[], at={17: save_as_they_do, 19: 'SIGKILL'}, expect=-9)
    job.forget_events()
    job.launch(resume=named)
    assert ([(step['iter'], step['indices']) for step in job.steps]
            == [(step['iter'], step['indices']) for step in job.uninterrupted().steps[17:]])


def test_auto_resume_through_latest_pth_does_not_rewind(tmp_path):
    job = Job(tmp_path)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch(resume=job.work_dir / 'latest.pth')
    job.assert_same_as_uninterrupted()


def test_stock_resume_reads_our_checkpoint(tmp_path):
    job = Job(tmp_path, validate=False)
    job.launch(at={('after_train_epoch', 12): 'SIGTERM'}, expect=75)
    job.launch(hooks=[], resume=job.checkpoints[-1])
    assert job.iterations == list(range(36))


def test_an_ema_hook_that_is_told_to_resume_never_rewinds(tmp_path):
    job = Job(tmp_path, ema=True)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    hooks = [dict(type='AutoResumeHook'), dict(type='EMAHook', momentum=0.1, priority=49,
                                               resume_from=str(job.checkpoints[-1]))]
    job.launch(ema=False, hooks=hooks, at={30: 'SIGTERM'}, expect=75)
    job.launch(ema=False, hooks=hooks)
    job.assert_same_as_uninterrupted()


def test_an_evaluation_by_epoch_is_refused_by_the_iteration_runner(tmp_path):
    job = Job(tmp_path, config=dict(runner=dict(type='IterBasedRunnerWithCancel', max_iters=9)))
    assert "constructor='mm_trainhooks.WithCancel'" in job.launch(expect=1).log
    assert not job.steps


def test_auto_resume_works_before_the_first_stock_file_and_revives_no_cancelled_run(tmp_path):
    from mmdet.utils import find_latest_checkpoint

    job = Job(tmp_path)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    job.launch(resume=find_latest_checkpoint(str(job.work_dir)), at={17: 'cancel'})
    job.launch(resume=find_latest_checkpoint(str(job.work_dir)))
    assert job.iterations == list(range(17))


def test_a_stamp_that_stock_resume_carried_along_is_ignored(tmp_path):
    job = Job(tmp_path, validate=False)
    job.launch(at={('after_train_epoch', 12): 'SIGTERM'}, expect=75)
    job.launch(hooks=[], resume=job.checkpoints[-1], at={26: 'SIGKILL'}, expect=-9)
    assert 'Resuming at iteration 24 (end of epoch 2)' in job.launch().log


def test_the_save_best_of_mmseg_does_without_a_score(tmp_path):
    def use_its_hook():
        class EvalHook(mmseg_core.EvalHook):
            def __init__(self, *args, test_fn, **kwargs):
                super().__init__(*args, **kwargs)
                mmseg_apis.single_gpu_test = test_fn

        legacy_job.EvalHook = EvalHook

    mmseg_core, mmseg_apis = map(pytest.importorskip, ('mmseg.core', 'mmseg.apis'))
    job = troubles.troubled(tmp_path, dict(metric=[12]), epochs=2, before=use_its_hook)
    job.launch()
    assert troubles.incidents(job) == [('metric', [(12, 12)], 'no score')]
    assert job.result['best'] == job.events('validation')[0]['score']
