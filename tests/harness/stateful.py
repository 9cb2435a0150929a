"""Nets, hooks and transforms that keep state where real projects do, and declare none of it."""
import collections
import copy
import enum
import importlib
import os
import random
import threading

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from . import toy
from .options import STACK

Hook = importlib.import_module('mmengine.hooks' if STACK == 'engine' else 'mmcv.runner').Hook
HOOKS = importlib.import_module('mmengine.registry' if STACK == 'engine' else 'mmcv.runner').HOOKS
Range = collections.namedtuple('Range', 'low high')


def hook(kind):
    return HOOKS.register_module(force=True)(kind)


def net_of(runner):
    return getattr(runner.model, 'module', runner.model).net


def optimizer_of(runner):
    return runner.optim_wrapper.optimizer if STACK == 'engine' else runner.optimizer


def loader_of(runner):
    if STACK == 'engine':
        return runner.train_dataloader
    return getattr(runner.data_loader, '_dataloader', runner.data_loader)


def replace_loader(runner, loader):
    setattr(*((runner.train_loop, 'dataloader') if STACK == 'engine' else (runner, 'data_loader')),
            loader)


def wider_loader(runner, batch_size, dataset=None):
    old = loader_of(runner)
    dataset = dataset or old.dataset
    # Its seed is drawn here, as MMEngine draws that of a sampler that is built without one.
    sampler = torch.utils.data.DistributedSampler(dataset, *toy.rank_and_size()[::-1],
                                                  seed=np.random.randint(2**31))
    collate = old.collate_fn
    if STACK == 'legacy':
        collate = type(collate)(collate.func, batch_size=batch_size)
    return DataLoader(dataset, batch_size, sampler=sampler, collate_fn=collate)


class Streaming(toy.Net):
    """A memory in the head, shaped like the batch, which a flag above it resets after a test."""

    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.reset()

        def reset(self):
            self.embedding = self.timestamp = None

        def forward(self, x):
            if self.embedding is None:
                self.embedding, self.timestamp = torch.zeros_like(x), x.new_zeros(len(x), 1)
            fused = x + 0.3 * self.embedding + 0.01 * self.timestamp
            self.embedding, self.timestamp = fused.detach(), self.timestamp + 1
            return fused

    def __init__(self):
        super().__init__()
        self.memory = self.Memory()
        self.tested = False

    def forward(self, x, y):
        if self.tested:
            self.memory.reset()
            self.tested = False
        return super().forward(self.memory(x), y)

    def score(self, x, y):
        self.tested = True
        self.memory.reset()
        return super().score(self.memory(x), y)


class Banked(toy.Net):
    """A dict of tensors and arrays, and an int that becomes a tensor."""

    def __init__(self):
        super().__init__()
        self.metas = None
        self.next_id = 0

    def forward(self, x, y):
        if self.metas is not None:
            x = x + 0.1 * self.metas['feature'] + float(self.metas['poses'][0].sum()) * 0.01
        self.metas = {'feature': x.detach().mean(0), 'poses': [x.detach().cpu().numpy()[:1]]}
        self.next_id = self.next_id + (y > 0).sum()
        return super().forward(x + 0.001 * self.next_id, y)


class Mood(enum.Enum):
    CALM, WILD = 1, 2


class Meter:
    total = 0.0


class Assigner:
    __slots__ = ('threshold',)


class Everything(toy.Net):
    """Each kind of value, and a number that only the config sets."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.gain = float(os.environ.get('GAIN', 1))
        self.assigner = Assigner()
        self.assigner.threshold = 0.5
        self.recent = collections.deque(maxlen=3)
        self.seen = collections.defaultdict(lambda: 1)
        self.shared = {'values': [], 'function': torch.tanh}
        self.same_list = self.shared['values']
        self.counts = np.zeros(3)
        self.center = torch.zeros(8)
        self.register_buffer('drift', torch.zeros(8), persistent=False)
        self.generators = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3),
                           torch.Generator().manual_seed(4)]
        self.range, self.mood, self.meter, self.labels = Range(0, 1), Mood.CALM, None, set()

    def forward(self, x, y):
        first, second, third, fourth = self.generators
        self.meter = self.meter or Meter()
        shift = (first.random() + second.rand() + third.random()
                 + torch.rand((), generator=fourth).item() + self.assigner.threshold
                 + sum(self.recent) + self.seen[int(y[0])] + len(self.same_list) + self.counts.sum()
                 + self.range.high + self.mood.value + self.meter.total + len(self.labels)
                 + type(self).calls)
        type(self).calls += 1
        self.assigner.threshold *= 0.9
        self.recent.append(float(x[0, 0]))
        self.seen[int(y[0])] += 1
        self.shared['values'].append(np.float32(1))
        self.counts[int(y[0])] += 1
        self.center.data.add_(x.mean(0).cpu())
        self.drift += 0.1 * x[0]
        self.range, self.mood = Range(0, float(x.max())), Mood(1 + int(y[0]) % 2)
        self.meter.total += 0.5
        self.labels.add(int(y[0]) + len(self.same_list) % 5)
        toy.record('gain', value=self.gain)
        x = self.shared['function'](x) + 0.01 * (shift + self.center.to(x) + self.drift)
        return super().forward(self.gain * x, y)


class Locking(toy.Net):
    """The flag says that there is a lock, and no file can hold one."""

    def __init__(self):
        super().__init__()
        self.ready = False

    def forward(self, x, y):
        if not self.ready:
            self.lock, self.ready = threading.Lock(), True
        with self.lock:
            return super().forward(x, y)


class Hoarding(toy.Net):
    def forward(self, x, y):
        self.head.activation = torch.zeros(1).expand(2**19)
        return super().forward(x, y)


class SharesALayer(toy.Net):
    def forward(self, x, y):
        self.backbone[3].second_head = self.head
        return super().forward(x, y)


class IgnoresItsFile(toy.Net):
    def __init__(self):
        super().__init__()
        self.head._load_from_state_dict = lambda *args, **kwargs: None


@hook
class Teacher(Hook):
    """A second model on the runner, a view of the weights, and a copy of the first ones."""

    def before_run(self, runner):
        runner.eval_model = copy.deepcopy(net_of(runner))
        for _ in range(12):  # as deep as a real one
            runner.eval_model = nn.Sequential(runner.eval_model)

    def before_train(self, runner):
        self.views = net_of(runner).head.state_dict()
        self.anchor = self.views['bias'].clone()

    def before_train_iter(self, runner, **_):
        *_, weight, _ = runner.eval_model.parameters()
        weight.data.lerp_(self.views['weight'], 0.2)
        self.views['weight'].lerp_(weight.data, 0.1)
        self.views['bias'].lerp_(self.anchor, 0.1)

    if STACK == 'legacy':
        def before_run(self, runner, copy_model=before_run):  # noqa: F811
            copy_model(self, runner)
            self.before_train(runner)


@hook
class FreezesOnce(Hook):
    done = False

    def before_train_iter(self, runner, **_):
        if runner.iter == 5:
            net_of(runner).backbone[0].requires_grad_(False)
        if runner.iter == 14:
            net_of(runner).backbone[3].eval()
        if runner.iter >= 8 and not self.done:
            net_of(runner).head.weight.data.mul_(0.5)
            self.done = True


@hook
class SetsUpLazily(Hook):
    """Behind a flag, in the first step that it sees from `start` on."""

    def __init__(self, what, start=0):
        self.what, self.start, self.ready = what, start, False

    def before_train_iter(self, runner, **_):
        if runner.iter >= self.start and not self.ready:
            self.ready = True
            if self.what == 'file':
                self.file = open(os.devnull, 'w')  # noqa: SIM115
            elif self.what == 'forward hook':
                net_of(runner).head.register_forward_hook(lambda module, given, out: 0.5 * out)
            elif self.what == 'dataset':
                loader_of(runner).dataset.shift = 0.5
            else:
                os.environ['SHIFT'] = '0.5'
        if self.what == 'file' and self.ready:
            self.file.write('.')


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, sample):
        return {**sample, 'x': sample['x'] + self.by}


class Piped(toy.Samples):
    shift = 0

    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.pipeline = [Shift(0.1)]

    def __getitem__(self, index):
        sample = Shift(self.shift + float(os.environ.get('SHIFT', 0)))(super().__getitem__(index))
        for transform in self.pipeline:
            sample = transform(sample)
        return sample


class Drawing:
    def __init__(self, inner=None):
        self.options = {'inner': inner, 'random': random.Random()}
        self.generators = (np.random.default_rng(), np.random.RandomState(), torch.Generator())
        self.generators[2].seed()

    def __call__(self, sample):
        import cv2

        first, second, third = self.generators
        noise = (self.options['random'].random() + first.random() + second.rand()
                 + torch.rand((), generator=third).item() + cv2.randu(np.zeros(1), 0, 1).item())
        sample = {**sample, 'x': sample['x'] + 0.1 * noise, 'noise': torch.tensor([noise])}
        return self.options['inner'](sample) if self.options['inner'] else sample


class OwnGenerators(Piped):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.pipeline = [Drawing(Drawing(Drawing(Drawing())))]


class CachedOnRequest(Piped):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        vars(self.pipeline[0]).update(results_cache=[], use_cached='USE_CACHED' in os.environ)


@hook
class Switch(Hook):
    """Acts at the start of epoch 1 alone, and counts the epochs by itself."""

    def __init__(self, what):
        self.what, self.epochs = what, 0

    def before_train_epoch(self, runner):
        self.epochs += 1
        if self.epochs == 2:
            getattr(self, self.what)(runner)

    def loader(self, runner):
        replace_loader(runner, wider_loader(runner, 6))

    def pipeline(self, runner):
        loader_of(runner).dataset.pipeline = [Shift(random.random())]

    def transform(self, runner):
        loader_of(runner).dataset.pipeline[0].by *= 3

    def group(self, runner):
        head = net_of(runner).head
        head.extra = nn.Parameter(torch.rand(3))
        head.register_forward_hook(lambda module, given, out: out * module.extra)
        optimizer = optimizer_of(runner)
        optimizer.add_param_group({**optimizer.param_groups[0], 'params': [head.extra]})

    def layers(self, runner):
        net = net_of(runner)
        net.backbone[2] = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(16, affine=False))
        net.backbone[3].p = 0.4


class WithSpare(toy.Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(8))

    def forward(self, x, y):
        return super().forward(x * self.spare, y)


@hook
class AddsAGroupInAStep(Hook):
    def __init__(self):
        self.added = False

    def before_run(self, runner):
        parameters = optimizer_of(runner).param_groups[0]['params']
        parameters[:] = [each for each in parameters if each is not net_of(runner).spare]

    def before_train_iter(self, runner, **_):
        if runner.iter >= 7 and not self.added:
            optimizer, self.added = optimizer_of(runner), True
            optimizer.add_param_group({**optimizer.param_groups[0],
                                       'params': [net_of(runner).spare]})


@hook
class GrowsTheBatch(Hook):
    """As progressive GANs do, inside an iteration."""

    def before_train_iter(self, runner, **_):
        if runner.iter >= 1 and loader_of(runner).batch_size != 6:
            loader = wider_loader(runner, 6)
            if STACK == 'engine':
                loop = runner.train_loop
                loop.dataloader = loader
                loop.dataloader_iterator = type(loop.dataloader_iterator)(loader)
            else:
                runner.data_loader.__init__(loader)


@hook
class KeepsADiary(Hook):
    """Two files for each epoch. With `rebuilds`, it also makes a pipeline from an earlier one."""

    def __init__(self, rebuilds):
        self.rebuilds, self.folder = rebuilds, None

    def before_run(self, runner):
        self.folder = runner.work_dir

    def before_train_epoch(self, runner):
        self.file = open(f'{runner.work_dir}/diary{runner.epoch}', 'w')  # noqa: SIM115
        print('iteration', file=self.file)
        np.save(f'{self.folder}/diary{runner.epoch}.npy', net_of(runner).head.bias.detach())
        if self.rebuilds and runner.epoch:
            earlier = np.load(f'{self.folder}/diary{runner.epoch - 1}.npy')
            loader_of(runner).dataset.pipeline = [Shift(0.1)] * runner.epoch + [
                Shift(float(earlier[0]))]

    def after_train_iter(self, runner, **_):
        print(runner.iter, file=self.file)

    def after_train_epoch(self, runner):
        self.file.close()
