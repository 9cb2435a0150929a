"""A GAN, a compiled step, an object in the message hub, and a runner that has its own entry."""
import threading

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import MODELS
from torch import nn

from harness import Job, toy


@MODELS.register_module(force=True)
class ToyGan(BaseModel):
    def __init__(self, net):
        super().__init__()
        self.generator, self.discriminator = nn.Linear(8, 8), nn.Linear(8, 1)
        self.steps = 0

    def forward(self, *args, **kwargs): ...

    def train_step(self, data, optim_wrapper):
        fake = self.generator(torch.randn(4, 8))
        self.steps += 1
        if self.steps % 2:
            loss = self.discriminator(torch.cat([fake.detach(), -data['x']])).square().mean()
            optim_wrapper['discriminator'].update_params(loss)
        else:
            loss = (fake - data['x']).square().mean()
            optim_wrapper['generator'].update_params(loss)
        return {'loss': loss}


def with_two_optimizers(runner, train):
    runner.optim_wrapper = OptimWrapperDict(**{
        name: OptimWrapper(torch.optim.Adam(part.parameters(), 0.01))
        for name, part in getattr(runner.model, 'module', runner.model).named_children()
        if name != 'data_preprocessor'})
    train()


def gan(tmp_path, **options):
    config = {'model.type': 'ToyGan', 'param_scheduler': None}
    if options.get('ranks', 1) > 1:
        config['model_wrapper_cfg.type'] = 'MMSeparateDistributedDataParallel'
    return Job(tmp_path, config=config, validate=False, epochs=2, drive=with_two_optimizers,
               **options)


def test_a_gan_whose_parts_each_have_a_ddp_wrapper(tmp_path):
    job, straight = (gan(tmp_path / name, ranks=2, samples=96) for name in ('stopped', 'straight'))
    job.launch(at={16: 'SIGTERM'}, expect=75)
    log = job.launch().log
    straight.launch()
    assert 'do not match' not in log and 'Not bit-exact' not in log
    assert (job.steps, job.result) == (straight.steps, straight.result)


def test_a_gan_goes_on_with_one_rank_after_two(tmp_path):
    job = gan(tmp_path, ranks=2, samples=96)
    job.launch(at={16: 'SIGTERM'}, expect=75)
    assert 'number of ranks 2 -> 1' in gan(tmp_path, samples=96).launch().log


def test_optimizers_that_take_turns_get_no_advice_on_unused_parameters(tmp_path):
    log = gan(tmp_path, hooks=[dict(type='GradChecker', interval=12)]).launch().log
    assert 'grad/generator' in log and 'find_unused_parameters' not in log


class Tally:
    steps = 0


class KeepsObjectsInTheHub(Hook):
    def after_train_iter(self, runner, **_):
        hub = runner.message_hub
        tally = hub.get_info('tally') or Tally()
        tally.steps += 1
        hub.update_info('tally', tally)
        toy.record('tally', steps=tally.steps)


def test_an_object_in_the_message_hub_is_carried_past_a_stock_file_that_pickled_it(tmp_path):
    def drive(runner, train):
        runner.register_hook(KeepsObjectsInTheHub())
        train()

    job = Job(tmp_path, drive=drive, validate=False)
    job.launch(at={18: 'SIGTERM'}, expect=75)
    job.launch(at={30: 'SIGKILL'}, expect=-9)
    assert 'Not bit-exact' not in job.launch().log
    assert job.events('tally')[-1]['steps'] == 36


def test_an_object_in_the_message_hub_that_cannot_be_saved_is_named(tmp_path):
    def drive(runner, train):
        runner.message_hub.update_info('guard', threading.Lock())
        train()

    log = Job(tmp_path, epochs=1, stock_checkpoints=None).launch(drive=drive).log
    assert "Not bit-exact: message_hub['runtime_info']['guard'] is a lock" in log


def test_a_runner_with_an_entry_of_its_own_gets_the_hooks(tmp_path):
    def fit(runner, train):
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        runner.param_schedulers = runner.build_param_scheduler(runner.param_schedulers)
        loop = runner.train_loop
        runner.call_hook('before_run')
        loop.run()

    job = Job(tmp_path, drive=fit)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch, 'compiler'), reason='needs torch.compile')
def test_a_compiled_step_resumes_exactly(tmp_path):
    job = Job(tmp_path, validate=False, epochs=1, config={'compile': dict(backend='eager')})
    job.launch(at={5: 'SIGTERM'}, expect=75)
    torch.load(job.checkpoints[-1], weights_only=True)
    assert 'Not bit-exact' not in job.launch().log
    job.assert_same_as_uninterrupted()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch, 'compiler'), reason='needs torch.compile')
def test_a_compiled_step_on_three_ranks_says_that_it_may_not_be_exact(tmp_path):
    job = Job(tmp_path, validate=False, epochs=1, ranks=3,
              config={'compile': dict(backend='eager')})
    job.launch(at={1: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact: with `compile`' in job.launch().log
