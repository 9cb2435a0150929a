"""What GradChecker adds to a step, beside the usual ways to check gradients.

Each contender trains its own copy of a model in a real MMEngine runner on one CPU thread, and they
take turns step by step. On the small net, what each adds is its step minus the unchecked step of
that round. On ResNet-50 that would drown in noise, so each check is timed where it runs.
GradChecker also has work spread over the step: a hook on each parameter, and the phase probe. That
is measured as a difference on a ResNet-50 a thirty-second as wide, and added.

- `detect_anomalous_params` only finds unused parameters; it reads no gradient.
- The plain loop asks each parameter for a missing gradient, `isfinite` and a norm.
- The lean loop reads one norm a parameter, the least that finds a NaN. On a GPU both loops would
  also wait for the device once or twice a parameter, which a CPU does not show.
- The floor sums one flat tensor as large as all gradients, which was written just before. That is
  the barest pass over that much memory.
"""
import math
import random
import statistics
import tempfile
import time
from unittest import mock

import torch
from mmengine.model import BaseModel, detect_anomalous_params
from mmengine.optim import OptimWrapper
from torch import nn

from mm_trainhooks import IterBasedRunnerWithCancel
from mm_trainhooks.gradients.gate import GradientGate

from ._report import goal, ratio, summary, table


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
                         nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.path = nn.Sequential(convolution(inputs, width, 1), nn.ReLU(True),
                                  convolution(width, width, 3, stride), nn.ReLU(True),
                                  convolution(width, 4 * width, 1))
        self.shortcut = (nn.Identity() if inputs == 4 * width
                         else convolution(inputs, 4 * width, 1, stride))

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu_()


class Classifier(BaseModel):
    def __init__(self, layers, features, classes):
        super().__init__()
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(features, classes)

    def forward(self, images, labels, mode):
        return {'loss': nn.functional.cross_entropy(self.head(self.backbone(images)), labels)}


def resnet50(base=64):
    layers, channels = [convolution(3, base, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], base
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, base * 2**stage, 2 if stage and not block else 1))
            channels = 4 * base * 2**stage
    return Classifier(layers, channels, 1000)


def narrow_resnet50():
    return resnet50(base=2)


def small_net():
    return Classifier([convolution(3, 16, 3), nn.ReLU(), convolution(16, 32, 3, 2), nn.ReLU()],
                      32, 10)


def plain_loop(loss, model):
    squares = 0
    for name, parameter in model.named_parameters():
        if parameter.grad is None or not torch.isfinite(parameter.grad).all():
            raise ArithmeticError(name)
        squares += parameter.grad.norm().item() ** 2
    return math.sqrt(squares)


def lean_loop(loss, model):
    if not math.isfinite(sum(parameter.grad.norm().item() for parameter in model.parameters())):
        raise ArithmeticError


CONTENDERS = {'unchecked': None, 'GradChecker': None,
              'detect_anomalous_params': detect_anomalous_params,
              'plain loop': plain_loop, 'lean loop': lean_loop}


def timed(check, seconds):
    def call(*args):
        started = time.process_time()
        result = check(*args)
        seconds.append(time.process_time() - started)
        return result

    return call


def runner_for(name, build, batch, side, folder, seconds):
    torch.manual_seed(0)
    model, check = build(), CONTENDERS[name]

    class Checked(OptimWrapper):
        def backward(self, loss):
            super().backward(loss)
            if check:
                timed(check, seconds)(loss, model)

    samples = [{'images': torch.randn(3, side, side), 'labels': n % 10} for n in range(8 * batch)]
    return IterBasedRunnerWithCancel(
        model, folder, experiment_name=f'{name}_{build.__name__}_{batch}_{side}',
        train_dataloader=dict(dataset=samples, batch_size=batch,
                              sampler=dict(type='InfiniteSampler'),
                              collate_fn=dict(type='default_collate')),
        optim_wrapper=Checked(torch.optim.SGD(model.parameters(), lr=1e-5)),
        train_cfg=dict(by_epoch=False, max_iters=10**6), log_level='ERROR',
        default_hooks=dict(checkpoint=None, logger=None),
        custom_hooks=[dict(type='mm_trainhooks.GradChecker')] * (name == 'GradChecker'))


def measure(names, build, batch, side, rounds):
    """For each contender, its whole steps and the checks in them."""
    steps, checks = ({name: [] for name in names} for _ in range(2))
    gate = timed(GradientGate.allows_update, checks['GradChecker'])
    order = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(
            GradientGate, 'allows_update', gate):
        runners = {name: runner_for(name, build, batch, side, folder, checks[name])
                   for name in names}
        for _ in range(1 + rounds):
            for name in order.sample(names, len(names)):
                timed(runners[name].step, steps[name])()
    return [{name: values[1:] for name, values in times.items()} for times in (steps, checks)]


def floor(build, rounds=50):
    flat = torch.empty(sum(parameter.numel() for parameter in build().parameters()))
    seconds = []
    for _ in range(rounds):
        timed(torch.sum, seconds)(flat.fill_(1))
    return seconds


def minus(these, those):
    return [this - that for this, that in zip(these, those)]


def main():
    torch.set_num_threads(1)
    steps, _ = measure(list(CONTENDERS), small_net, batch=8, side=16, rounds=1000)
    bare = steps.pop('unchecked')
    table(['Small net, 8 tensors', f'Added to a step of {summary(bare)}'],
          [(name, summary(minus(values, bare))) for name, values in steps.items()])

    steps, checks = measure(['unchecked', 'GradChecker'], narrow_resnet50, 2, 64, rounds=300)
    spread = max(0, statistics.median(
        minus(minus(steps['GradChecker'], checks['GradChecker']), steps['unchecked'])))
    steps, checks = measure(list(CONTENDERS), resnet50, batch=2, side=224, rounds=10)
    del checks['unchecked']
    checks['GradChecker'] = [seconds + spread for seconds in checks['GradChecker']]
    table(['ResNet-50, 161 tensors', f'Added to a step of {summary(steps["unchecked"])}'],
          [*((name, summary(values)) for name, values in checks.items()),
           ('floor', summary(floor(resnet50)))])
    ours = checks.pop('GradChecker')
    goal('Percent of a step on two images', 100 * ratio(ours, steps['unchecked']), at_most=2)
    del checks['detect_anomalous_params']
    for name, theirs in checks.items():
        goal(f'GradChecker / {name}', ratio(ours, theirs), at_most=1)


if __name__ == '__main__':
    main()
