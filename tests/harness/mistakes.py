"""Silent mistakes as users make them, and idioms that look like them and are fine."""
import copy
import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset, get_worker_info

from . import toy
from .options import STACK

if STACK == 'engine':
    from mmengine.model import BaseModule
else:
    from mmcv.runner import BaseModule, build_optimizer


def is_fixed():
    return bool(os.environ.get('FIXED'))


class Backbone(BaseModule):
    def __init__(self, checkpoint=None, prefix=None):
        super().__init__(checkpoint and dict(type='Pretrained', checkpoint=checkpoint,
                                             prefix=prefix))
        self.stem, self.bn, self.fc = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(self.bn(self.stem(x)).relu())


class ForgetfulBackbone(Backbone):
    def init_weights(self):
        nn.init.xavier_uniform_(self.fc.weight)


def trained(module):
    """Returns weights as training would leave them."""
    return {key: value + torch.rand_like(value) if value.is_floating_point() else value
            for key, value in module.state_dict().items()}


class Careless(toy.Net, BaseModule):
    def __init__(self):
        super().__init__()
        self.encoder = Backbone(os.environ['WEIGHTS'], 'backbone.' if is_fixed() else None)
        self.blocks = (nn.ModuleList if is_fixed() else list)([nn.Linear(8, 8)])
        self.gate, self.depth = nn.Linear(8, 8), nn.Linear(8, 1)
        self.spare = nn.Linear(8, 8)
        self.frozen_bn = nn.BatchNorm1d(8).requires_grad_(False)
        self.calls, self.memory = 0, torch.zeros(8)
        if STACK == 'legacy':  # as its train.py does
            self.init_weights()

    def features(self, x):
        self.calls += 1
        x = self.frozen_bn(x + 0.1 * self.memory) * min(1, self.calls / 50)
        self.memory = x.detach()[0]
        return self.blocks[0](self.encoder(x)) + self.gate(x).detach()

    def forward(self, x, y):
        features = self.features(x)
        return {**super().forward(features, y), 'loss_size': features.detach().abs().mean(),
                'loss_new': torch.tensor(features.tolist(), requires_grad=True).std(),
                'depth': F.l1_loss(self.depth(features), x[:, :1])}

    def score(self, x, y):
        return super().score(self.features(x), y)


class Idiomatic(toy.Net, BaseModule):
    def __init__(self):
        super().__init__()
        self.encoder = Backbone(os.environ['WEIGHTS'], 'backbone.')
        self.encoder.stem.requires_grad_(False)
        self.slow = nn.Linear(8, 8)  # its rate is zero
        self.reference = copy.deepcopy(self.backbone)  # trainable, but only run without autograd
        self.guide, self.ema_teacher = nn.Linear(8, 3), nn.Linear(8, 3)
        self.average = copy.deepcopy(self.head).requires_grad_(False)
        self.hidden = [nn.Linear(8, 3)]
        self.perceptual = {'net': nn.Linear(3, 3).eval()}
        self.heads = [self.head]
        self.rare = nn.Linear(8, 1)
        self.steps = self.calls = 0
        self.memory, self.test_flag, self.last_features, self.results = None, False, None, []
        self.grid_size, self.grid = 0, torch.zeros(0)
        if STACK == 'legacy':
            self.init_weights()

    def train(self, mode=True):
        super().train(mode)
        self.encoder.bn.eval()
        self.guide.eval()
        return self

    def features(self, x):
        self.calls += 1
        if self.grid_size != len(x):
            self.grid_size, self.grid = len(x), torch.arange(len(x))[:, None] / 100
        x = x + self.grid + (0 if self.memory is None else 0.1 * self.memory)
        self.memory = x.detach().mean(0)
        self.last_features = self.slow(self.encoder(x))
        return self.last_features

    def forward(self, x, y):
        if self.test_flag:
            self.memory.zero_()
            self.test_flag = False
        self.steps += 1
        features = self.backbone(self.features(x))
        logits = self.heads[0](features)
        with torch.no_grad():
            target, soft = self.reference(x), self.hidden[0](x)
            self.average.weight.lerp_(self.head.weight, 0.1)
        soft = soft + (self.guide(x) + self.ema_teacher(x)).detach()
        entropy, distance = F.cross_entropy(logits, y), F.mse_loss(features, target)
        boxes = self.rare(x)
        assert type(self) is Idiomatic  # as `super(type(self), self)` and pickle need
        return {'loss_cls': entropy + distance, 'ce': entropy, 'distance': distance.mean(),
                'loss_kd': [F.mse_loss(self.perceptual['net'](logits), soft), torch.tensor(0.5)],
                'loss_box': boxes.abs().mean() if self.steps == 20 else torch.zeros(()),
                'acc': (logits.argmax(1) == y).float().mean(), 'top': logits.max(),
                'feat_norm': features.norm()}

    def score(self, x, y):
        self.test_flag = True
        self.results.append(x)
        return super().score(self.features(x), y)


class ManyBackbones(toy.Net, BaseModule):
    """Its backbones name the files in $FOLDER. They are frozen, so only loading matters."""

    def __init__(self):
        super().__init__()
        folder = os.environ['FOLDER']
        self.forgetful = ForgetfulBackbone(f'{folder}/forgotten.pth')
        self.nested = Backbone(f'{folder}/nested.pth')
        self.other = Backbone(f'{folder}/other.pth')
        self.downloaded = Backbone('https://127.0.0.1:9/downloaded.pth')
        self.half_precision = Backbone(f'{folder}/half.pth')
        self.teacher = nn.Sequential(Backbone(f'{folder}/half.pth'))  # it is filled in later
        self.old_style = nn.Sequential(Backbone())
        self.old_style.pretrained = f'{folder}/old_style.pth'
        for child in list(self.children())[2:]:
            child.requires_grad_(False)
        self.norm = nn.BatchNorm1d(8).requires_grad_(False).eval()
        self.coarse = nn.Parameter(torch.full((8,), 1000, dtype=torch.float16))
        self.seg_head = nn.Linear(8, 1).requires_grad_(False)
        if STACK == 'legacy':
            self.init_weights()

    def forward(self, x, y):
        return {**super().forward(self.norm(x) * self.coarse.float() / 1000, y),
                'loss_mask': self.seg_head(x).abs().mean()}


class Staged(toy.Net):
    """One head has a loss only in a late stage. That of the other one was forgotten."""

    def __init__(self):
        super().__init__()
        self.late, self.forgotten = nn.Linear(8, 1), nn.Linear(8, 1)
        self.register_buffer('steps', torch.tensor(0))

    def forward(self, x, y):
        self.steps += 1
        losses, late, _ = super().forward(x, y), self.late(x), self.forgotten(x)
        if 102 < self.steps < 105:
            losses['loss_late'] = late.abs().mean()
        return losses


class FrozenAtFirst(toy.Net):
    def __init__(self):
        super().__init__()
        self.backbone[0].requires_grad_(False)


class UnsplitStream(IterableDataset):
    """Each worker gets all of the samples, and a copy of the generator."""

    def __init__(self, size, training=True):
        self.samples, self.generator = toy.Samples(size, training), np.random.RandomState(0)

    def __len__(self):
        return len(self.samples)

    def __iter__(self):
        worker = get_worker_info()
        if is_fixed():
            self.generator.seed(worker.id)
        for index in range(len(self))[worker.id::worker.num_workers] if is_fixed() else range(
                len(self) // 2):
            sample = self.samples[index]
            yield {**sample, 'x': sample['x'] * self.generator.uniform(0.9, 1.1)}


class Unseeded(toy.Remembering):
    """It is told the epoch, and does not use that."""

    shuffle = True

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.RandomState(0).permutation(self.size).tolist())


def model_of(runner):
    return getattr(runner.model, 'module', runner.model)


def with_custom_keys(custom_keys):
    """Returns the config and the `drive` that give the job this `paramwise_cfg`."""
    paramwise = dict(custom_keys=custom_keys)
    if STACK == 'engine':
        return {'optim_wrapper.paramwise_cfg': paramwise,
                'optim_wrapper.optimizer.weight_decay': 1e-4}, lambda runner, train: train()

    def drive(runner, train):
        optimizer = dict(type='SGD', lr=0.05, momentum=0.9, weight_decay=1e-4,
                         paramwise_cfg=paramwise)
        runner.optimizer = build_optimizer(runner.model, optimizer)
        runner.meta['config'] += f'optimizer = {optimizer!r}\n'
        train()

    return {}, drive


def with_milestones(*epochs):
    if STACK == 'engine':
        return {'param_scheduler': [dict(type='MultiStepLR', milestones=list(epochs))]}
    return {'lr_config': dict(policy='step', step=list(epochs))}


toy.Unseeded = Unseeded  # where the jobs look for a sampler's name
