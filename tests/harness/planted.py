"""Faults for `verify` and `replay` to find. Those for `replay` lie in wait for one sample."""
import importlib
import os
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import toy
from .options import STACK

_stack = importlib.import_module('mmengine.hooks' if STACK == 'engine' else 'mmcv.runner')
_HOOKS = importlib.import_module('mmengine.registry').HOOKS if STACK == 'engine' else _stack.HOOKS
_REENTRANT = {} if torch.__version__.startswith('1.') else {'use_reentrant': True}
ODD_SAMPLE = 7


class Jitter:
    def __call__(self, sample):
        return {**sample, 'x': sample['x'] + 0.01 * np.random.rand()}


class EveryFifth:
    count = 0

    def __call__(self, sample):
        self.count += 1
        return {**sample, 'x': -sample['x']} if self.count % 5 == 0 else sample


class OwnGenerator:
    def __call__(self, sample):
        return {**sample, 'x': sample['x'] + np.random.default_rng().random()}


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Piped(toy.Samples):
    middle = Jitter

    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.pipeline = Compose(Jitter(), Compose(Jitter(), self.middle()), Jitter())

    def get_data_info(self, index):
        return {'lidar_points': {'lidar_path': f'velodyne/{index:06d}.bin'}}

    def __getitem__(self, index):
        return self.pipeline(super().__getitem__(index))


class Counting(Piped):
    middle = EveryFifth


class CountingOnRank1(Piped):
    @staticmethod
    def middle():
        return EveryFifth() if os.environ['RANK'] == '1' else Jitter()


class Unseeded(Piped):
    middle = OwnGenerator


class Load:
    def __call__(self, sample):
        if sample['index'] == ODD_SAMPLE and not os.environ.get('FILE_IS_REPAIRED'):
            raise ValueError('cannot reshape array of size 0')
        return sample


class Unreadable(Piped):
    middle = Load


class Marked(toy.Samples):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == ODD_SAMPLE:
            sample['x'][0] = -100
        return sample


class HoldsNan(toy.Samples):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == ODD_SAMPLE:
            sample['x'][0] = float('nan')
        return sample


class ShufflesAnyhow(toy.Remembering):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.size), self.size))


class WithStem(toy.Net):
    """Has a masked softmax, whose infinities are no fault, and a cache, which is none either."""

    def __init__(self):
        super().__init__()
        self.mask = Mask()
        self.gate = Gate()
        self.embed = nn.Linear(8, 8)
        self.stem = self.Stem()

    def forward(self, x, y):
        return super().forward(self.stem(self.gate(self.embed(x), self.mask(x)), raw=x), y)

    class Stem(nn.Module):
        def forward(self, features, raw):
            return features


class Mask(nn.Module):
    cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = self.build(x)
        return self.cache

    def build(self, x):
        return torch.ones(x.shape[1]).index_fill(0, torch.tensor([1]), 0).log()


class Gate(nn.Module):
    def forward(self, features, mask):
        return features * (features.tanh() + mask).softmax(1)


class Temporal(WithStem):
    class Stem(nn.Module):
        previous = None

        def forward(self, features, raw):
            fused = features if self.previous is None else features + self.previous
            self.previous = features.detach()
            return fused


class TemporalWithScratch(WithStem):
    class Stem(Temporal.Stem):
        def forward(self, features, raw):
            self.scale = 1 + np.random.rand()
            return super().forward(features * self.scale, raw)


class CountsSteps(WithStem):
    """As in Dynamic R-CNN, what it counts has no effect for a long time."""

    class Stem(nn.Module):
        steps = 0

        def forward(self, features, raw):
            self.steps += 1
            return features * (1 + self.steps // 100)


class ChangedByValidation(toy.Net):
    """As in StreamPETR, the step after a validation is unlike the others."""

    def __init__(self):
        super().__init__()
        self.validated = False

    def forward(self, x, y):
        reset, self.validated = self.validated, False
        return super().forward(x * (1 + reset), y)

    def score(self, x, y):
        self.validated = True
        return super().score(x, y)


_LATE = {'factor': 1}


class ReadsAGlobal(toy.Net):
    def forward(self, x, y):
        return super().forward(x * _LATE['factor'], y)


@_HOOKS.register_module(force=True)
class SetsAGlobal(_stack.Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 17:
            _LATE['factor'] = 2


@_HOOKS.register_module(force=True)
class KeepsASecondModel(_stack.Hook):
    """As BEVFormer's runner does."""

    def before_run(self, runner):
        runner.second = nn.BatchNorm1d(1)

    def after_train_iter(self, runner, **_):
        runner.second.running_mean += 1


@_HOOKS.register_module(force=True)
class AveragesEachEpoch(_stack.Hook):
    def before_train_epoch(self, runner):
        self.start = runner.iter

    def after_train_epoch(self, runner):
        runner.logger.info(1 / (runner.iter - self.start))


def _rounding_error():
    return 1 + 1e-4 * random.SystemRandom().random()


class NoisyForward(WithStem):
    class Stem(nn.Module):
        def forward(self, features, raw):
            return features * _rounding_error()


class NoisyBackward(WithStem):
    class Stem(nn.Module):
        def forward(self, features, raw):
            features.register_hook(lambda gradient: gradient * _rounding_error())
            return features


class NoisyTemporal(WithStem):
    class Stem(TemporalWithScratch.Stem):
        def forward(self, features, raw):
            return super().forward(features, raw) * _rounding_error()


@_HOOKS.register_module(force=True)
class Diary(_stack.Hook):
    def __init__(self, file):
        self.file = file

    def before_train_iter(self, runner, **_):
        with open(self.file, 'a') as diary:
            diary.write(f'{runner.iter}\n')


@_HOOKS.register_module(force=True)
class OwnDecay(_stack.Hook):
    def __init__(self):
        self.calls = 0

    def before_train_iter(self, runner, **_):
        self.calls += 1
        optimizer = runner.optim_wrapper if STACK == 'engine' else runner.optimizer
        optimizer.param_groups[0]['lr'] = 0.1 / self.calls


class LogOfNegative(WithStem):
    class Stem(nn.Module):
        def forward(self, features, raw):
            shifted = raw + 50
            logarithm = shifted.log()
            return features + logarithm


class SqrtAtZero(WithStem):
    class Stem(nn.Module):
        def forward(self, features, raw):
            energy = features.square() * (raw > -50)
            norm = energy.sqrt()
            return features + norm


class Overflow(WithStem):
    class Stem(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Linear(8, 8, bias=False).requires_grad_(False)
            nn.init.constant_(self.scale.weight, 1e37)

        def forward(self, features, raw):
            return features + 1e-38 * self.scale(raw)


class OverflowBesideMask(WithStem):
    def forward(self, x, y):
        mask = self.mask(x)
        features = self.gate(self.embed(x), mask)
        weights = (-x).exp()
        return toy.Net.forward(self, features * weights, y)


class ByChance(WithStem):
    """Fails only if all three generators are where they were."""

    class Stem(nn.Module):
        def forward(self, features, raw):
            draw = random.random() + np.random.rand() + torch.rand(()).item()
            if raw.min() < -50:
                raise ArithmeticError(f'drew {draw}')
            return features


class Recomputed(SqrtAtZero):
    def forward(self, x, y):
        features = checkpoint(self.stem, self.embed(x), x, **_REENTRANT)
        return toy.Net.forward(self, features, y)


class InPlace(WithStem):
    def forward(self, x, y):
        return super().forward(x.add_(50).log_(), y)


class SpoilsItsMemory(LogOfNegative):
    def __init__(self):
        super().__init__()
        self.register_buffer('memory', torch.zeros(8))

    def forward(self, x, y):
        features = self.stem(self.embed(x) + 0.1 * self.memory, raw=x)
        self.memory = features.detach().mean(0)
        return toy.Net.forward(self, features, y)


class SpoilsItsMemoryForLater(SpoilsItsMemory):
    def forward(self, x, y):
        features = self.embed(x) + self.stem(0.1 * self.memory, raw=torch.zeros(8))
        self.memory = 0.5 * self.memory + (x + 50).log().mean(0)
        return toy.Net.forward(self, features, y)


class BadTensorHook(WithStem):
    class Stem(nn.Module):
        def forward(self, features, raw):
            doubled = features * 2
            doubled.register_hook(lambda gradient: gradient / (raw > -50))
            return doubled


@_HOOKS.register_module(force=True)
class SpoilsGradients(_stack.Hook):
    def after_backward(self, runner):
        if runner.iter == 2:
            next(runner.model.parameters()).grad.fill_(float('nan'))


class Reshapes(WithStem):
    class Stem(nn.Module):
        def forward(self, features, raw):
            if os.environ.get('CODE_IS_CHANGED'):
                return features.view(7, 7)
            if raw.min() < -50:
                raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')
            return features


class Mapped(WithStem):
    def forward(self, x, y):
        return toy.Net.forward(self, torch.vmap(self.embed)(x), y)


@_HOOKS.register_module(force=True)
class Export(_stack.Hook):
    def __init__(self, file):
        self.file = file

    def before_train_iter(self, runner, **_):
        if os.environ.get('EXPORT_EXISTS'):
            torch.load(self.file)
        torch.save(torch.tensor(runner.iter), self.file)


@_HOOKS.register_module(force=True)
class ShrinksUpdates(_stack.Hook):
    """Its count is lost at a resume, and shows only in the next update."""

    calls = 0

    def after_backward(self, runner):
        type(self).calls += 1
        if runner.iter % 4 == 3:
            next(runner.model.parameters()).grad /= self.calls


class SharesRandomParameters(toy.Samples):
    def __init__(self, size, training=True):
        from mmcv import transforms

        super().__init__(size, training)
        self.pipeline = Compose(transforms.TransformBroadcaster(
            mapping=dict(img='img'), auto_remap=True, share_random_params=True,
            transforms=[transforms.RandomApply([transforms.RandomFlip(prob=0.5)], prob=0.9)]))

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        first, second = self.pipeline({'img': [sample['x'].numpy().reshape(2, 4, 1)] * 2})['img']
        assert (first == second).all()
        return {**sample, 'x': torch.from_numpy(first.flatten())}
