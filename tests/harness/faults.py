"""Nets with something wrong in their gradients, and healthy ones that look as if they had."""
import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mm_trainhooks.base.ranks import rank_and_size

from . import toy
from .options import STACK


def planted(calls, rank=1):
    """`calls` counts this launch's steps from 1. With several ranks only `rank` is hit."""
    own, size = rank_and_size()
    return str(calls) in os.environ.get('FAULT_AT', '').split() and (size == 1 or own == rank)


def at(*steps):
    return {'FAULT_AT': ' '.join(map(str, steps))}


class Plain(toy.Net):
    calls = 0

    def forward(self, x, y):
        return {'loss_cls': nn.functional.cross_entropy(self.head(self.backbone(x)), y)}

    def due(self):
        self.calls += 1
        return planted(self.calls)


class DeadBranch(Plain):
    def __init__(self):
        super().__init__()
        self.aux = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1))


class SkippedBranch(DeadBranch):
    def forward(self, x, y):
        return {**super().forward(x, y),
                'loss_aux': x.new_zeros(()) if self.due() else self.aux(x).square().mean()}


class ZeroWeight(DeadBranch):
    def forward(self, x, y):
        return {**super().forward(x, y), 'loss_aux': 0 * self.aux(x).mean()}


class LateParameter(Plain):
    def forward(self, x, y):
        if not hasattr(self, 'gain'):
            self.gain = nn.Parameter(x.new_ones(()))
        return super().forward(x * self.gain, y)


class LogOfNegative(Plain):
    def forward(self, x, y):
        size = self.head.weight.square().mean()
        return {**super().forward(x, y),
                'loss_depth': [size, 0.01 * torch.log(-size if self.due() else size)]}


class HugeInput(Plain):
    """Leaves BatchNorm a mean that is finite and useless, and a memory that is not finite."""

    def __init__(self):
        super().__init__()
        self.register_buffer('memory', torch.zeros(()))

    def forward(self, x, y):
        x = x * (1e25 if self.due() else 1)
        self.memory = 0.5 * self.memory + x.square().mean()
        return {**super().forward(x, y), 'loss_size': 1e-3 * self.memory * self.head.bias.sum()}


class SqrtAtZero(Plain):
    def forward(self, x, y):
        features = self.backbone(x)
        distance = (features * (0 if self.due() else 1)).square().sum().sqrt()
        return {'loss_cls': nn.functional.cross_entropy(self.head(features), y),
                'loss_distance': 0.01 * distance}


class Overflow(Plain):
    """The loss and every other gradient stay finite."""

    def forward(self, x, y):
        gain = 1e30 if self.due() else 1
        return {**super().forward(x, y),
                'loss_bias': ((self.head.bias - self.head.bias.detach()) * gain * gain).sum()}


class Steep(Plain):
    """Finite gradients, whose squares are not."""

    def forward(self, x, y):
        return {**super().forward(x, y),
                'loss_bias': 1e25 * (self.head.bias - self.head.bias.detach()).sum()}


class BadInput(Plain):
    def forward(self, x, y):
        return super().forward(x * float('nan') if self.due() else x, y)


class ConstantInfinity(Plain):
    """Every gradient is finite, so DDP tells the other ranks nothing."""

    def forward(self, x, y):
        return {**super().forward(x, y),
                'loss_prior': x.new_tensor(float('inf') if self.due() else 0)}


class Awkward(Plain):
    """Frozen, thawing, zero-initialised, checkpointed and shared parts, and a logged NaN."""

    def __init__(self):
        super().__init__()
        self.backbone[0].requires_grad_(False)
        self.spare = nn.Linear(2, 2).requires_grad_(False)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.twin = self.head
        nn.init.zeros_(self.block[1].weight)

    def forward(self, x, y):
        self.calls += 1
        if self.calls == 3 and rank_and_size()[1] == 1:
            self.backbone[0].weight.requires_grad_()
        features = self.backbone(x)
        reentrant = {'use_reentrant': True} if hasattr(torch, 'compile') else {}
        features = features + checkpoint(self.block, features, **reentrant)
        return {'loss_cls': nn.functional.cross_entropy(self.twin(features), y),
                'iou': x.new_tensor(float('nan'))}


class NamedSamples(toy.Samples):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 7:
            sample['x'][2] = float('inf')
        return {**sample, 'sample_idx': 1000 + int(index)}


class RaisingSample(toy.Samples):
    def __getitem__(self, index):
        if index == 7:
            raise OSError('truncated file')
        return super().__getitem__(index)


class GradScaler:
    """Stands in where torch's own works only on CUDA: before 2.3."""

    def __init__(self, device, init_scale):
        self.factor, self.finite = init_scale, None

    def is_enabled(self):
        return True

    def scale(self, value):
        return value * self.factor

    def unscale_(self, optimizer):
        self.finite = all([  # noqa: C419 - every gradient is divided
            parameter.grad.div_(self.factor).isfinite().all() for group in optimizer.param_groups
            for parameter in group['params'] if parameter.grad is not None])

    def step(self, optimizer):
        if self.finite is None:
            self.unscale_(optimizer)
        if self.finite:
            optimizer.step()

    def update(self, new_scale=None):
        self.factor, self.finite = self.factor * (1 if self.finite else 0.5), None

    def get_scale(self):
        return self.factor

    def state_dict(self):
        return {'scale': self.factor}


class HalfPrecision(Plain):
    """Its gradients pass through float16, where the first loss scales overflow."""

    def forward(self, x, y):
        logits = self.head(self.backbone(x)).half().float()
        return {'loss_cls': nn.functional.cross_entropy(logits, y)}


def with_scaler(init_scale=2.0**21):
    """A `drive` that gives the stack's own AMP code a scaler that works on the job's device."""
    def drive(runner, train):
        device = next(runner.model.parameters()).device.type
        if device == 'cuda':
            scaler = torch.cuda.amp.GradScaler(init_scale)
        else:
            scaler = getattr(getattr(torch, 'amp', None), 'GradScaler', GradScaler)(
                device, init_scale=init_scale)
        (_scale_engine if STACK == 'engine' else _scale_legacy)(runner, scaler)
        train()
        toy.record('scale', value=scaler.get_scale())

    return drive


def _scale_engine(runner, scaler):
    from mmengine.optim import AmpOptimWrapper, OptimWrapper

    class AnyDevice(AmpOptimWrapper):
        optim_context = OptimWrapper.optim_context

    # AmpOptimWrapper's constructor insists on a GPU.
    wrapper = runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    wrapper.__class__, wrapper.loss_scaler, wrapper._scale_update_param = AnyDevice, scaler, None


def _scale_legacy(runner, scaler):
    from mmcv.runner import Fp16OptimizerHook, GradientCumulativeFp16OptimizerHook, OptimizerHook

    hook = next(hook for hook in runner.hooks if isinstance(hook, OptimizerHook))
    hook.__class__ = (GradientCumulativeFp16OptimizerHook if hasattr(hook, 'cumulative_iters')
                      else Fp16OptimizerHook)
    hook.loss_scaler, hook._scale_update_param = scaler, None
