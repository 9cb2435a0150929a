"""Runners that a script or a notebook builds, with no config."""
import itertools

import torch
from mmengine.runner import Runner
from torch.utils.data import DataLoader

import mm_trainhooks
from harness import Job, engine_job, toy

_names = itertools.count()


def by_hand(job, lr=0.05, then=Runner.train, loader=dict, at=None, expect=0):
    def drive(*_):
        torch.manual_seed(0)
        counter = engine_job.Counter()
        job.options.at = at or {}
        runner = Runner(
            engine_job.ToyModel('harness.toy.Net'), str(job.work_dir), randomness=dict(seed=0),
            train_dataloader=DataLoader(toy.Samples(48), 4, shuffle=True, **loader()),
            train_cfg=dict(by_epoch=True, max_epochs=3), experiment_name=f'hand{next(_names)}',
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=lr, momentum=0.9)),
            custom_hooks=[mm_trainhooks.AutoResumeHook(save_every=5), counter,
                          engine_job.Recorder(job.options, counter)])
        then(runner)

    return job.launch(hooks=[], drive=drive, expect=expect).log


def test_a_loader_with_a_generator_of_its_own(tmp_path):
    def seeded():
        return dict(generator=torch.Generator().manual_seed(3))

    stopped, straight = Job(tmp_path / 'stopped'), Job(tmp_path / 'straight')
    by_hand(stopped, loader=seeded, at={17: 'SIGTERM'}, expect=75)
    by_hand(stopped, loader=lambda: dict(seeded(), num_workers=2))
    by_hand(straight, loader=seeded)
    assert stopped.steps == straight.steps
    stock = DataLoader(range(48), 4, shuffle=True, **seeded())
    assert [step['indices'] for step in straight.steps] == [
        batch.tolist() for _ in range(3) for batch in stock]


def test_a_new_rate_takes_effect(tmp_path):
    job = Job(tmp_path)
    by_hand(job, at={17: 'SIGTERM'}, expect=75)
    assert 'was 0.05 in the checkpoint and is now 0.001' in by_hand(job, lr=0.001)
    assert job.steps[17]['lr'] == 0.001


def test_the_loader_hook_after_an_earlier_validation(tmp_path):
    def drive(runner, train):
        runner.val()
        train()

    weights = {f'encoder.{key}': torch.ones_like(value)
               for key, value in toy.Net().state_dict().items()}
    torch.save(weights, tmp_path / 'weights.pth')
    job = Job(tmp_path, stock_checkpoints=None, load_from=str(tmp_path / 'weights.pth'),
              hooks=[dict(type='CheckpointLoader', keywords='encoder.', replacement='net.'),
                     dict(type='AutoResumeHook')])
    job.launch(drive=drive)
    assert job.steps == job.uninterrupted().steps
