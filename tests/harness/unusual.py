"""Nets and hooks that make weights late, or keep state in unusual places."""
import copy
import os

import torch
from torch import nn
from torch.nn.utils import prune

from . import toy
from .stateful import Hook, hook, net_of, optimizer_of


class LateBuffer(toy.Net):
    def forward(self, x, y):
        if not hasattr(self, 'center'):
            self.register_buffer('center', x.mean(0))
            self.aliases = [self.center]
        self.aliases[0].lerp_(x.mean(0), 0.1)
        return super().forward(x - self.center, y)


class LateBatchBuffer(toy.Net):
    def forward(self, x, y):
        if not hasattr(self, 'first'):
            self.register_buffer('first', x.clone())
        return super().forward(x - self.first, y)


class LateBufferWithCode(toy.Net):
    def forward(self, x, y):
        if not hasattr(self, 'center'):
            self.register_buffer('center', x.mean(0))
            self.shift = lambda x: x - self.center
        return super().forward(self.shift(x), y)


class LateParameter(toy.Net):
    def __init__(self):
        super().__init__()
        self.gain = None

    def forward(self, x, y):
        if self.gain is None:
            self.gain = nn.Parameter(torch.rand(8))
        return super().forward(x * self.gain, y)


class LateLayer(toy.Net):
    def __init__(self):
        super().__init__()
        self.first = None

    def forward(self, x, y):
        if self.first is None:
            self.first = nn.Linear(8, 8)
        return super().forward(self.first(x), y)


class PrunedInAStep(toy.Net):
    def forward(self, x, y):
        if not prune.is_pruned(self.head):
            prune.l1_unstructured(self.head, 'weight', 0.2)
        return super().forward(x, y)


class LazyHead(toy.Net):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3)


class LosesABuffer(LateBuffer):
    """As if its code were edited between launches."""

    def __init__(self):
        super().__init__()
        if not os.environ.get('EDITED'):
            self.register_buffer('table', torch.ones(2))


@hook
class ChangesTheModel(Hook):
    def __init__(self, what, stage='before_train'):
        self.what, self.stage = what, stage

    def before_train(self, runner):
        if self.stage == 'before_train':
            getattr(self, self.what)(runner, net_of(runner))

    def before_train_epoch(self, runner):
        if self.stage == 'before_train_epoch' and not hasattr(net_of(runner), 'made'):
            getattr(self, self.what)(runner, net_of(runner))

    def teacher(self, runner, net):
        net.made = copy.deepcopy(net.backbone).requires_grad_(False)

    def pruning(self, runner, net):
        net.made = nn.Identity()
        prune.l1_unstructured(net.head, 'weight', 0.2)

    def parameter(self, runner, net):
        net.made = nn.Parameter(torch.rand(3))
        optimizer = optimizer_of(runner)
        optimizer.add_param_group({**optimizer.param_groups[0], 'params': [net.made]})


class UsesWhatIsMade(toy.Net):
    def forward(self, x, y):
        losses = super().forward(x, y)
        pull = self.made if isinstance(self.made, nn.Parameter) else self.made(x).mean()
        return {**losses, 'loss_pull': (self.head.bias - pull).square().mean()}
