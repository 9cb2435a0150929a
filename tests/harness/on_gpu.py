"""Models and hooks that keep tensors on their device, and settings for a job on one."""
import os

import torch

from . import main, toy
from .options import STACK

SCALING = dict(loss_scale=dict(init_scale=2.0**21, growth_interval=5))
AMP = ({'optim_wrapper': dict(type='AmpOptimWrapper', **SCALING)} if STACK == 'engine'
       else {'optimizer_config': dict(type='Fp16OptimizerHook', **SCALING)})


def deterministic():
    """A `before`, without which two runs on a real GPU may differ."""
    os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'
    torch.backends.cudnn.deterministic = True


SHORT = dict(epochs=1, validate=False, stock_checkpoints=None, before=deterministic)


def assert_same(job, **changes):
    job.assert_same_as_uninterrupted(before=job.options.before, drive=job.options.drive, **changes)


def resumes_exactly(job, *stops):
    for stop in stops:
        job.launch(at={stop: 'SIGTERM'}, expect=75)
    job.launch()
    assert_same(job)


def head_of(runner):
    return getattr(runner.model, 'module', runner.model).net.head


class NetWithAttributes(toy.Net):
    """Remembers in plain attributes, on the device and on the host, as temporal detectors do."""

    def __init__(self):
        super().__init__()
        self.memory, self.bank = None, {}

    def forward(self, x, y):
        if self.memory is not None:
            assert self.bank['count'].device.type == 'cpu'
            x = x + 0.1 * self.memory + self.bank['queue'][0] / self.bank['count'].item()
        self.memory = x.mean(0)
        self.bank = {'count': self.bank.get('count', torch.zeros(1)) + 1, 'queue': [x.amax(0)]}
        return super().forward(x, y)


class NetWithExtraState(toy.Net):
    memory = torch.zeros(())

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state

    def forward(self, x, y):
        mixed = x + 0.1 * self.memory
        self.memory = x.mean(0)
        return super().forward(mixed, y)


class Lookahead(main.stack.Hook):
    """Pulls the head towards a slow copy of it, and says nothing of its state."""

    slow = steps = None

    def before_train_iter(self, runner, **_):
        weight = head_of(runner).weight.detach()
        if self.slow is None:
            self.slow, self.steps = weight.clone(), torch.zeros(1)
        assert self.steps.device.type == 'cpu'
        self.steps += 1
        self.slow.lerp_(weight, 1 / self.steps.item())
        weight.lerp_(self.slow, 0.1)


class LookaheadWithStateDict(Lookahead):
    def state_dict(self):
        return {'slow': self.slow, 'steps': self.steps}

    def load_state_dict(self, state):
        self.slow, self.steps = state['slow'], state['steps']


class LookaheadInTheCheckpoint(Lookahead):
    """The way that MMEngine offers. Its state is out of sight, so only this way restores it."""

    state = {}
    slow = property(lambda self: self.state.get('slow'),
                    lambda self, value: self.state.update(slow=value))
    steps = property(lambda self: self.state.get('steps'),
                     lambda self, value: self.state.update(steps=value))

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['lookahead'] = dict(self.state)

    def after_load_checkpoint(self, runner, checkpoint):
        self.state.update(checkpoint['lookahead'])


def with_hook(kind):
    """A `drive`."""
    def drive(runner, train):
        runner.register_hook(kind())
        train()

    return drive
