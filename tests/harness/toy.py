"""A model and data that use every generator, so that any slip changes the weights."""
import hashlib
import importlib
import itertools
import json
import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, IterableDataset, Sampler

from mm_trainhooks.base.ranks import rank_and_size


def resolve(dotted):
    module, _, name = dotted.rpartition('.')
    return getattr(importlib.import_module(module), name)


def digest(tensors):
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.detach().cpu().numpy().tobytes())
    return hasher.hexdigest()[:16]


def record(event, **fields):
    """Appends to this rank's trace, from the trainer or from a worker."""
    with open(os.environ['TOY_TRACE'], 'a') as trace:
        trace.write(json.dumps({'event': event, **fields}) + '\n')


class Samples:
    metainfo = {'classes': ('a', 'b', 'c')}

    def __init__(self, size, training=True):
        fixed = np.random.RandomState(size)
        self.points = fixed.randn(size, 8).astype('float32')
        self.flag = (fixed.rand(size) < 0.4).astype('int64')
        self.training = training

    def __len__(self):
        return len(self.points)

    def get_data_info(self, index):
        return {'width': 1 + 2 * self.flag[index], 'height': 2}

    def __getitem__(self, index):
        if self.training:
            record('load', index=int(index))
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        point = torch.from_numpy(self.points[index])
        return {'x': point + 0.1 * noise.sum(), 'y': int(point[:3].argmax()), 'index': int(index),
                'noise': noise}


class DrawnWhenBuilt(Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        if training:
            self.points = self.points[np.random.permutation(size)][torch.randperm(size).numpy()]


class Balanced:
    """Keeps its draw where CBGSDataset does."""

    def __init__(self, size, training=True):
        self.dataset = Samples(size, training)
        self.flag = np.zeros(size, 'int64')
        self.sample_indices = (np.random.choice(size, size).tolist() if training
                               else list(range(size)))

    def __len__(self):
        return len(self.sample_indices)

    def __getitem__(self, index):
        return self.dataset[self.sample_indices[index]]


class Stream(IterableDataset):
    def __init__(self, size, training=True):
        self.samples = Samples(size, training)

    def __len__(self):
        return len(self.samples)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self)))


class Net(nn.Module):
    """`forward` gives the losses; `score` gives a number for each validation sample."""

    def __init__(self, width=16):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(),
                                      nn.Dropout(0.2))
        self.head = nn.Linear(width, 3)

    def forward(self, x, y):
        scale = 1 + 0.01 * (random.random() + np.random.rand())
        return {'loss_cls': nn.functional.cross_entropy(self.head(self.backbone(x)), y) * scale}

    def score(self, x, y):
        return self.head(self.backbone(x)).softmax(1)[range(len(y)), y].tolist()


class WiderNet(Net):
    def __init__(self):
        super().__init__(width=20)


class NetWithMemory(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer('previous', None)

    def forward(self, x, y):
        mixed = x if self.previous is None else x + 0.1 * self.previous
        self.previous = x.mean(0)
        return super().forward(mixed, y)


class NetWithRareBranch(Net):
    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(8, 8)

    def forward(self, x, y):
        return super().forward(self.rare(x) if self.backbone[1].num_batches_tracked % 5 == 0 else x,
                               y)


class Buckets(BatchSampler):
    """Groups as mmdet's AspectRatioBatchSampler does, half-filled buckets and all."""

    def __init__(self, sampler, batch_size):
        super().__init__(sampler, batch_size, drop_last=False)
        self.buckets = [[], []]

    def __iter__(self):
        for index in self.sampler:
            bucket = self.buckets[index % 3 == 0]
            bucket.append(index)
            if len(bucket) == self.batch_size:
                yield bucket[:]
                bucket.clear()
        rest, self.buckets = sum(self.buckets, []), [[], []]
        for start in range(0, len(rest), self.batch_size):
            yield rest[start:start + self.batch_size]


class Remembering(Sampler):
    """Has a generator of its own, so that each pass depends on all before it."""

    def __init__(self, dataset, seed=None):
        self.size = len(dataset)
        self.random = random.Random(5)

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from self.random.sample(range(self.size), self.size)


class Saving(Remembering):
    def state_dict(self):
        return {'random': self.random.getstate()}

    def load_state_dict(self, state):
        self.random.setstate(state['random'])


class Endless(Remembering):
    def __iter__(self):
        return (number * 7 % self.size for number in itertools.count())


class DrawingLazily(Remembering):
    """Asks numpy's global generator for each index."""

    def __iter__(self):
        return (int(np.random.randint(self.size)) for _ in range(self.size))


class Unrepeatable(Remembering):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.size), self.size))


class SlicingSamples(Remembering):
    """A project's sampler, whose skip counts samples and holds until it is reset."""

    epoch = start = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def skip_iter_at_epoch_x(self, inner_iter):
        self.start = inner_iter

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.size), self.size)[self.start:])


class Counter:
    """A user's hook with state. It draws a random number, and counts in two stages."""

    def __init__(self):
        self.state = {'steps': 0, 'epochs': 0, 'sum': np.float32(0), 'rank': None}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def before_train_epoch(self, runner):
        self.state['epochs'] += 1

    def before_train_iter(self, runner, **_):
        if self.state['rank'] is None:
            self.state['rank'] = rank_and_size()[0]
        self.state['steps'] += 1
        self.state['sum'] += np.float32(random.random())


def act(options, key, runner):
    action = options.at.get(key)
    if action is None or options.on_rank not in (None, rank_and_size()[0]):
        return
    if callable(action):
        action(runner)
    elif action == 'cancel':
        runner.should_stop = True
    elif action == 'raise':
        raise MemoryError('planted failure')
    elif action.startswith('group '):
        assert os.getsid(0) == os.getpid(), 'only a session that this job leads is signalled'
        os.killpg(0, getattr(signal, action.split()[1]))
    else:
        os.kill(os.getpid(), getattr(signal, action))


def record_step(runner, batch, batch_idx, optimizer, loss, counter):
    group = optimizer.param_groups[0]
    record('step', iter=runner.iter, epoch=runner.epoch, batch_idx=batch_idx,
           indices=batch['index'].tolist(), noise=batch['noise'].tolist(), lr=group['lr'],
           momentum=group.get('momentum'), loss=float(loss),
           weights=digest(runner.model.state_dict().values()), counter=repr(counter.state))
