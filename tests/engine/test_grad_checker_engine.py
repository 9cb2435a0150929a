"""GradChecker with what only MMEngine has: several optimizers, data samples, and the digits."""
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import MODELS
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement, InstanceData

from harness import Job, toy
from harness.engine_job import ToyModel
from harness.faults import at, planted
from mm_trainhooks.gradients.naming import name_samples, nonfinite_values
from mm_trainhooks.run.events import Position, Step

RESUME = dict(type='AutoResumeHook')


@MODELS.register_module()
class Adversaries(ToyModel):
    """Trains as MMagic's GANs do: each side in turn, with the other frozen."""

    def __init__(self, net):
        super().__init__(net)
        del self.net
        self.generator, self.critic = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)
        self.calls = 0

    def train_step(self, data, optim_wrapper):
        self.calls += 1
        x = self.data_preprocessor(data, True)['x']
        self.critic.requires_grad_(True)
        optim_wrapper['critic'].update_params(
            (self.critic(self.generator(x).detach()) - 1).square().mean())
        self.critic.requires_grad_(False)
        critic = getattr(self.critic, 'module', self.critic)
        gain = float('nan') if planted(self.calls) else 1
        loss, log_vars = self.parse_losses({'loss_fool': gain * critic(self.generator(x)).square()})
        optim_wrapper['generator'].update_params(loss)
        return log_vars


def adversarial(folder, ranks=1, **checker):
    def drive(runner, train):
        model = getattr(runner.model, 'module', runner.model)
        runner.optim_wrapper = OptimWrapperDict(**{
            name: OptimWrapper(torch.optim.SGD(getattr(model, name).parameters(), lr=0.05))
            for name in ('generator', 'critic')})
        train()

    config = {'model.type': 'Adversaries', 'param_scheduler': None}
    if ranks > 1:
        config['model_wrapper_cfg.type'] = 'MMSeparateDistributedDataParallel'
    hooks = [RESUME, dict(type='GradChecker', interval=6, **checker)][:1 + bool(checker)]
    return Job(folder, hooks=hooks, drive=drive, config=config, ranks=ranks, samples=48 * ranks,
               epochs=1, validate=False, stock_checkpoints=None)


@pytest.mark.parametrize('ranks', [1, 2])
def test_several_optimizers_raise_no_alarm(tmp_path, ranks):
    job = adversarial(tmp_path / 'checked', ranks, on_nonfinite='raise')
    bare = adversarial(tmp_path / 'bare', ranks)
    log = job.launch().log
    bare.launch()
    assert job.steps == bare.steps
    assert 'GradChecker:' not in log
    assert all(f'{name}: ' in log for name in ('grad_norm', 'grad/critic', 'grad/generator'))


def test_only_the_spoilt_optimizer_skips(tmp_path):
    def note(runner):
        toy.record('sides', **{name: toy.digest(getattr(runner.model, name).parameters())
                               for name in ('generator', 'critic')})

    job = adversarial(tmp_path, on_nonfinite='skip')
    log = job.launch(env=at(4), at={3: note, 4: note}).log
    before, after = job.events('sides')
    assert before['generator'] == after['generator'] and before['critic'] != after['critic']
    assert 'Loss terms: loss_fool = nan' in log
    assert 'Gradients: generator (all 2 parameters)' in log


@pytest.mark.long
def test_digits(tmp_path):
    def train(hooks):
        def drive(*_):
            cfg = Config.fromfile(Path(__file__).parents[2] / 'configs/digits.py')
            cfg.merge_from_dict({'work_dir': str(tmp_path / f'digits{len(hooks)}'),
                                 'custom_hooks': hooks, 'train_cfg.max_epochs': 1,
                                 'experiment_name': 'digits'})
            toy.record('digits', weights=toy.digest(
                Runner.from_cfg(cfg).train().state_dict().values()))

        return job.launch(drive=drive).log

    pytest.importorskip('mmcv.transforms')
    pytest.importorskip('sklearn')
    job = Job(tmp_path)
    train([RESUME])
    log = train([RESUME, dict(type='GradChecker', interval=20)])
    bare, checked = job.events('digits')
    assert bare == checked
    assert 'grad/backbone: ' in log and 'GradChecker:' not in log


def test_data_samples_are_named_by_their_files():
    boxes = InstanceData(bboxes=torch.tensor([[0, 0, 1, float('nan')]]))
    batch = {'data_samples': [
        BaseDataElement(metainfo={'img_path': 'a.png', 'sample_idx': 1}),
        BaseDataElement(metainfo={'img_path': 'b.png', 'sample_idx': 2}, gt_instances=boxes)]}
    assert name_samples(Step(Position(), batch, [4, 9])) == (
        'dataset indices 4, 9; img_path a.png, b.png')
    assert nonfinite_values(batch) == ['data_samples[1].gt_instances.bboxes = nan']


def test_a_loss_that_cannot_be_seen_is_not_called_finite(tmp_path):
    def train_step(model, data, optim_wrapper):
        (model(data['x'], data['y'], mode='loss')['loss_cls'] * float('nan')).backward()
        optim_wrapper.step()

    def drive(runner, train):
        runner.model.__class__ = type('Own', (type(runner.model),), {'train_step': train_step})
        train()

    log = Job(tmp_path, hooks=[dict(type='GradChecker')]).launch(drive=drive, expect=1).log
    assert 'The loss was not checked' in log and 'The loss is finite' not in log
