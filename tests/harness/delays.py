"""Toy nets and datasets with a delay planted where the environment's TOY_DELAY says.

It holds a place, such as `forward`, and perhaps a rank: `forward@1`.
"""
import dataclasses
import inspect
import os
import tempfile
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mm_trainhooks.base.ranks import rank_and_size

from . import toy

SECONDS = 0.06  # a step; far more than the toy needs, even on a loaded machine


def planted(place, **options):
    return dict(net='harness.delays.Net', dataset='harness.delays.Samples',
                env={'TOY_DELAY': place}, **options)


def pause(place, seconds=SECONDS):
    if os.environ.get('TOY_DELAY') in (place, f'{place}@{rank_and_size()[0]}'):
        time.sleep(seconds)


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Jitter:
    def __call__(self, sample):
        return {**sample, 'x': sample['x'] + 0.01 * torch.rand(8)}


class Decode:
    def __call__(self, sample):
        pause('transform', SECONDS / 4)
        return sample


class Sometimes(Compose):
    pass


def plain_function(sample):
    pause('function', SECONDS / 4)
    return sample


class Samples(toy.Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.pipeline = Compose([Jitter(), Sometimes([Decode()]), plain_function])

    def __getitem__(self, index):
        pause('loader', SECONDS / 4)
        return self.pipeline(super().__getitem__(index))


class RecordFile(toy.Samples):
    """Opens its file once, which is sound with one worker."""

    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(bytes(range(size)))

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.002)
        return super().__getitem__(self.file.read(1)[0])


class Net(toy.Net):
    def forward(self, x, y):
        pause('forward')
        losses = super().forward(x, y)
        losses['loss_cls'].register_hook(lambda gradient: pause('backward'))
        return losses


class TwoHeads(toy.Net):
    def forward(self, x, y):
        loss = super().forward(x, y)['loss_cls']
        return {'loss_cls': [0.25 * loss, 0.75 * loss]}


class RarelySlow:
    def __call__(self, sample):
        if sample['index'] % 100 == 7:
            time.sleep(10 * SECONDS)
        return sample


class RareSamples(Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.pipeline.transforms.append(RarelySlow())


class _SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, place):
        context.place = place
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        pause(f'{context.place} backward')
        return gradient, None


class Block(nn.Module):
    def __init__(self, place, inputs, width=16):
        super().__init__()
        self.place = place
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(inplace=True),
                                    nn.Dropout(0.1), nn.Linear(width, 16))

    def forward(self, x):
        pause(self.place)
        return self.layers(_SlowGradient.apply(x, self.place))


class Assigner:
    def assign(self, y):
        pause('assigner')
        return y


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.assigner = nn.Linear(16, 3), Assigner()

    def forward(self, x):
        return self.classes(x)

    def loss(self, x, y):
        return nn.functional.cross_entropy(self(x), self.assigner.assign(y))


class Detector(nn.Module):
    """Its neck is checkpointed as TOY_CHECKPOINT says: `reentrant` or `nonreentrant`."""

    def __init__(self):
        super().__init__()
        self.backbone, self.neck = Block('backbone', 8, 1024), Block('neck', 16, 2048)
        self.head = Head()

    def forward(self, x, y):
        x, kind = self.backbone(x), os.environ.get('TOY_CHECKPOINT')
        how = ({'use_reentrant': kind == 'reentrant'}
               if 'use_reentrant' in inspect.signature(checkpoint).parameters else {})
        x = checkpoint(self.neck, x, **how) if kind else self.neck(x)
        return {'loss_cls': self.head.loss(x, y)}


@dataclasses.dataclass
class Features:
    x: object
    whole: object = None


class BoxingBlock(Block):
    def forward(self, x):
        features = Features([Features(_SlowGradient.apply(self.layers(x), self.place))])
        features.whole = features
        return features


class FillingBlock(Block):
    def forward(self, features):
        features.x = _SlowGradient.apply(self.layers(features.x[0].x), self.place)


class Boxed(Detector):
    """Its backbone returns an object, and its neck writes into that."""

    def __init__(self):
        super().__init__()
        self.backbone, self.neck = BoxingBlock('backbone', 8), FillingBlock('neck', 16)

    def forward(self, x, y):
        features = self.backbone(x)
        self.neck(features)
        return {'loss_cls': self.head.loss(features.x, y)}


class ModuleAssigner(nn.Module):
    def forward(self, y):
        return y


class HeadWithModuleAssigner(Head):
    def __init__(self):
        super().__init__()
        self.matcher = ModuleAssigner()

    def loss(self, x, y):
        return super().loss(x, self.matcher(y))


class ManyParts(Detector):
    """All of which cost more than its assigner."""

    def __init__(self):
        super().__init__()
        self.neck = nn.Sequential(*(Block('neck', 16, 256) for _ in range(20)))
        self.head = HeadWithModuleAssigner()
