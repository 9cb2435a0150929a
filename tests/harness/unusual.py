"""Nets and hooks that make weights late, or keep state in unusual places."""
import array
import copy
import datetime
import os
import queue
import threading
import types

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

from . import toy
from .options import STACK
from .stateful import Hook, hook, net_of, optimizer_of


class LateBuffer(toy.Net):
    def forward(self, x, y):
        if not hasattr(self, 'center'):
            self.register_buffer('center', x.mean(0))
            self.aliases = [self.center]
        self.aliases[0].lerp_(x.mean(0), 0.1)
        return super().forward(x - self.center, y)


class TransientBuffers(toy.Net):
    """`state_dict` leaves these out, but MMCV 1.x writes them, and a shared one by each name."""

    def __init__(self):
        super().__init__()
        self.first = self.second = torch.nn.Identity()
        self.first.register_buffer('drift', torch.zeros(8), persistent=False)

    def forward(self, x, y):
        if not hasattr(self, 'center'):
            self.register_buffer('center', x.mean(0), persistent=False)
        self.first.drift += 0.1 * x[0]
        return super().forward(x - self.center + 0.1 * self.second.drift, y)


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


class LongNests(toy.Net):
    """Each is too long to be followed entry by entry, and changes in its middle."""

    def __init__(self):
        super().__init__()
        count = 2001
        self.tensors = [torch.zeros(1) for _ in range(count)]
        self.lists = {number: [] for number in range(count)}
        self.objects = [types.SimpleNamespace(total=0.0) for _ in range(count)]
        self.constant = [{'name': str(number), 'box': np.ones(4)} for number in range(count)]
        self.constant[0]['table'] = self.constant

    def forward(self, x, y):
        self.tensors[7].data.add_(x.mean())
        self.lists[7].append(float(x.std()))
        self.objects[7].total += float(x.max())
        return super().forward(
            x + self.tensors[7] + 0.01 * (sum(self.lists[7]) + self.objects[7].total), y)


class LocksInALongNest(toy.Net):
    def __init__(self):
        super().__init__()
        self.slots = [[] for _ in range(2001)]

    def forward(self, x, y):
        self.slots[7].append(threading.Lock())
        return super().forward(x, y)


class Oddments(toy.Net):
    def __init__(self):
        super().__init__()
        self.slots = np.full((2, 2), None)
        self.records = np.zeros(2, [('count', 'i4'), ('phase', 'c8')])
        self.waiting = queue.Queue()
        self.day = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
        self.span = datetime.timedelta()

    def forward(self, x, y):
        shift = 0 if self.slots[1, 0] is None else self.slots[1, 0]
        self.slots[1, 0] = x.mean(0)
        self.records['count'] += 1
        self.waiting.put(x.mean(0))
        if self.waiting.qsize() > 2:
            shift = shift + self.waiting.get()
        self.span += datetime.timedelta(hours=5)
        self.day += self.span
        bias = self.head.bias
        bias.slow = 0.5 * getattr(bias, 'slow', 0) + bias.detach()
        return super().forward(x + shift + 0.01 * (
            self.day.hour + int(self.records['count'][0]) + bias.slow.sum()), y)


class Uninitialised(toy.Net):
    """As mmyolo's heads, which hold `torch.empty` until they have seen a batch."""

    def __init__(self):
        super().__init__()
        self.last, self.first = torch.empty(1).fill_(os.getpid()), None  # as memory may hold

    def forward(self, x, y):
        if self.first is None:
            self.first = self.last = x.mean().reshape(1)
        x, self.last = x + self.first + self.last, x.max().reshape(1)
        return super().forward(x, y)


class ArraysOfPython(toy.Net):
    def __init__(self):
        super().__init__()
        self.seen, self.means = bytearray(3), array.array('d')
        self.counts = np.frombuffer(self.seen, np.uint8)  # which forbids a resize
        self.sums = [array.array('f', [0]) for _ in range(2001)]
        self.flags = [bytearray(1) for _ in range(2001)]

    def forward(self, x, y):
        if not hasattr(self, 'late'):
            self.late = bytearray(), array.array('i')
        for each in self.late:
            each.append(len(each) % 7)
        self.seen[1] += 1
        self.means.append(float(x.mean()))
        self.sums[7][0] += float(x.max())
        self.flags[7][0] += 1
        return super().forward(x + 0.01 * (
            int(self.counts[1]) + sum(self.means) + self.sums[7][0] + self.flags[7][0]
            + sum(map(sum, self.late))), y)


@hook
class DeclaresItsRunner(Hook):
    def __init__(self):
        self.steps, self.tools = 0, None

    def before_run(self, runner):
        self.tools = [runner, runner.logger, optimizer_of(runner)]

    def before_train_iter(self, runner, **_):
        assert self.tools == [runner, runner.logger, optimizer_of(runner)]
        assert self.steps == runner.iter
        self.steps += 1

    def state_dict(self):
        return {'steps': self.steps, 'tools': self.tools}

    def load_state_dict(self, state):
        self.steps, self.tools = state['steps'], state['tools']


@hook
class MakesAScheduler(Hook):
    scheduler = None

    def after_train_iter(self, runner, **_):
        if runner.iter == 2:
            self.scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer_of(runner), [4, 16])
        if runner.iter >= 2:
            self.scheduler.step()


if STACK == 'engine':
    from mmengine.logging import MessageHub
    from mmengine.optim import ExponentialLR
    from mmengine.registry import PARAM_SCHEDULERS

    @PARAM_SCHEDULERS.register_module(force=True)
    class HoldsTheHub(ExponentialLR):
        """As mmagic's ReduceLR does."""

        def __init__(self, *args, **kwargs):
            self.hub = MessageHub.get_instance('rates')
            self.sources = {'hub': self.hub}
            super().__init__(*args, **kwargs)

        def step(self):
            assert self.hub is self.sources['hub'] is MessageHub.get_instance('rates')
            super().step()
