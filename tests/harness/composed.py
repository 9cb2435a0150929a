"""Writes a hook from parts: when it acts, what guards it, what it changes, which file it writes.

The hook is source code, as a user would write it, since the package reads what methods assign.
"""
import copy  # noqa: F401 - the composed code uses these
import os  # noqa: F401
import textwrap
import time  # noqa: F401

import numpy as np  # noqa: F401
import torch
from torch import nn  # noqa: F401

from . import toy
from .options import STACK
from .stateful import (  # noqa: F401
    Hook,
    Piped,
    Shift,
    hook,
    loader_of,
    net_of,
    optimizer_of,
    replace_loader,
    wider_loader,
)

SETTINGS = {'scale': 1.0}
# Each has its count, and the value of that count at which the hook first acts.
STAGES = {'before_train_epoch': ('runner.epoch', 1), 'after_train_epoch': ('runner.epoch', 0),
          'before_train_iter': ('runner.iter', 8), 'after_train_iter': ('runner.iter', 8)}
# Each has a line for the constructor, a condition, and a line that ends it.
GUARDS = {
    'nothing': ('', '{count} == {start}', ''),
    'a period': ('', '{count} % ({start} + 1) == 0', ''),
    'a flag': ('self.done = False', '{count} >= {start} and not self.done', 'self.done = True'),
    'a flag from the start': ('self.done = False', 'not self.done', 'self.done = True'),
    'a flag in a dict': ("self.state = {'done': False}",
                         "{count} >= {start} and not self.state['done']",
                         "self.state['done'] = True"),
    'a flag on the runner': ('', "{count} >= {start} and not hasattr(runner, 'done')",
                             'runner.done = True'),
    'a stage': ('self.stage = 0', '{count} >= {start} and self.stage == 0', 'self.stage = 1'),
    'a time': ('self.since = None', '{count} >= {start} and self.since is None',
               'self.since = time.time()'),
}
CHANGES = {
    'weights': 'net.head.weight.data.mul_(0.5)',
    'the optimizer': "optimizer_of(runner).param_groups[0]['weight_decay'] += 0.1",
    'a number': 'net.scale *= 0.5',
    'a dict': "net.shares['second'] += 0.5",
    'a tensor': 'net.offset = net.offset + net.head.bias.detach().mean()',
    'its own tensor': 'self.anchor = net.head.bias.detach().clone()',
    'a second model': 'self.teacher = copy.deepcopy(net.head)',
    'clipping': "clipping(runner)['max_norm'] *= 0.1",
    'freezing': 'net.backbone[0].requires_grad_(False)',
    'the dataset': 'loader_of(runner).dataset.shift += 0.25',
    'a transform': 'loader_of(runner).dataset.pipeline[0].by *= 2',
    'the pipeline': 'loader_of(runner).dataset.pipeline.append(Shift(net.head.bias[0].item()))',
    'the loader': 'replace_loader(runner, wider_loader(runner, 4))',
    'a layer': 'net.backbone[2] = nn.LeakyReLU(0.3)',
    'a forward hook': 'net.head.register_forward_hook(lambda module, given, out: 0.9 * out)',
    'a global': "SETTINGS['scale'] = 0.5",
}
STRUCTURE = ('a second model', 'the pipeline', 'the loader', 'a layer', 'a forward hook')
# Each has a line for the start of an epoch, and one for the end of an iteration.
FILES = {
    'none': ('', ''),
    'weights': ("np.save(f'{runner.work_dir}/file{runner.epoch}.npy', net.head.bias.detach())", ''),
    'an open log': ("self.file = open(f'{runner.work_dir}/file{runner.epoch}', 'w', buffering=1)",
                    'print(runner.iter, file=self.file)'),
    'a named log': ("self.path = f'{runner.work_dir}/file{runner.epoch}'; open(self.path, 'w')",
                    "print(runner.iter, file=open(self.path, 'a'), flush=True)"),
}


class Net(toy.Net):
    def __init__(self):
        super().__init__()
        self.scale, self.shares, self.offset = 1.0, {'first': 1.0, 'second': 0.0}, torch.zeros(8)

    def forward(self, x, y):
        scale = self.scale * SETTINGS['scale'] * sum(self.shares.values())
        return super().forward(scale * x + self.offset, y)


def clipping(runner):
    if STACK == 'engine':
        return runner.optim_wrapper.clip_grad_kwargs
    return next(each for each in runner.hooks if hasattr(each, 'grad_clip')).grad_clip


def draw_parts(draw):
    """Nothing can see a global change but by its guard, and a loader is only replaced in time."""
    while True:
        stage, guard, change, file = (draw.choice(list(each))
                                      for each in (STAGES, GUARDS, CHANGES, FILES))
        if (change != 'a global' or 'flag' in guard or guard == 'a stage') and (
                change != 'the loader' or stage == 'before_train_epoch'):
            return stage, guard, change, file


def compose(stage, guard, change, file):
    """Registers it as `Composed`, and returns its source."""
    built, condition, done = GUARDS[guard]
    count, start = STAGES[stage]
    lines = {name: [] for name in STAGES}
    lines['before_train_epoch'].append(FILES[file][0])
    lines['after_train_iter'].append(FILES[file][1])
    lines['before_train_iter'] += [
        'if self.anchor is not None: net.head.bias.data.lerp_(self.anchor, 0.1)',
        'if self.teacher is not None: net.head.bias.data.lerp_(self.teacher.bias.data, 0.1)']
    lines[stage] += [f'if {condition.format(count=count, start=start)}:', f'    {CHANGES[change]}',
                     f'    {done}']
    source = '\n'.join(['def __init__(self):', '    self.anchor = self.teacher = None',
                        f'    {built}', *(
        f'def {name}(self, runner, **_):\n' + textwrap.indent(
            '\n'.join(['net = net_of(runner)', *body]), '    ')
        for name, body in lines.items() if any(body))])
    source = f'class Composed(Hook):\n{textwrap.indent(source, "    ")}\n'
    exec(f'{source}hook(Composed)', globals())
    return source
