"""State that no checkpoint sees, kernels that vary, and odd batches, for the resume check."""
import itertools
import os
import random
import signal
import time

import numpy as np
import torch

from . import toy
from .jobs import wait_for


def _counter():
    numbers = itertools.count()
    return lambda: next(numbers)


_count = _counter()  # each job is forked from a process that never calls it


class Jitter(torch.autograd.Function):
    """Like a kernel that uses atomicAdd in its backward pass."""

    @staticmethod
    def forward(ctx, features):
        return features.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 + 1e-4 * (1 + random.SystemRandom().random()))


class Sampling(torch.nn.Module):
    def forward(self, features):
        doubled = features * 2
        sampled = Jitter.apply(doubled)
        return sampled / 2


class Jitters(toy.Net):
    def __init__(self):
        super().__init__()
        self.backbone.add_module('sampling', Sampling())


class CountsInAClosure(toy.Net):
    """BatchNorm takes the factor out again, so the loss hardly changes."""

    def forward(self, x, y):
        return super().forward(x * (1 + 0.01 * _count()), y)


class CountsOnRank1(toy.Net):
    def forward(self, x, y):
        return super().forward(x * (1 + 0.01 * _count() * (os.environ['RANK'] == '1')), y)


class JittersAndCounts(Jitters):
    def forward(self, x, y):
        return {'loss_cls': super().forward(x, y)['loss_cls'] * (1 + 0.001 * _count())}


class JittersAndScalesGradients(Jitters):
    """Its count changes no loss, only the update."""

    def forward(self, x, y):
        losses, factor = super().forward(x, y), 1 + _count()
        losses['loss_cls'].register_hook(lambda gradient: gradient * factor)
        return losses


class DrawsWithoutASeed(toy.Net):
    def forward(self, x, y):
        factor = 1e-9 ** np.random.default_rng().random()
        return {'loss_cls': super().forward(x, y)['loss_cls'] * factor}


class Timed(toy.Samples):
    """Its samples say when they were loaded, which training does not read."""

    def __getitem__(self, index):
        return {**super().__getitem__(index), 'loaded_at': np.array(time.time())}


class Listed(toy.Samples):
    """$ORDER stands for the hash seed of a set, and $ROOT for the folder of the data."""

    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.files = [f'{os.environ.get("ROOT", "/data")}/{number}.bin' for number in range(size)]
        random.Random(os.environ.get('ORDER', '')).shuffle(self.files)

    def __getitem__(self, index):
        return super().__getitem__(int(os.path.basename(self.files[index])[:-4]))


def kill_once_saved(job, iteration):
    """An action for `at`. Periodic checkpoints are written in the background."""
    def kill(runner):
        wait_for(lambda: list(job.work_dir.glob(f'iter_{iteration:010d}_*.pth')))
        os.kill(os.getpid(), signal.SIGKILL)

    return kill
