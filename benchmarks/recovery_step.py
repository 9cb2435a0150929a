"""What RecoveryHook adds to a step of ResNet-18, beside GradChecker, with which it shares code.

Each contender trains its own copy in a real MMEngine runner on one CPU thread, with AutoResumeHook,
and they take turns step by step. A difference of whole steps would drown in noise. So the check of
the gradients is timed where it runs, and everything else is measured as a difference on a ResNet-18
a thirty-second as wide, which has as many tensors, and added.
"""
import random
import statistics
import tempfile
from unittest import mock

import torch
from torch import nn

from mm_trainhooks import IterBasedRunnerWithCancel
from mm_trainhooks.gradients.gate import GradientGate

from ._report import goal, ratio, summary, table
from .grad_checker import Classifier, convolution, minus, timed

CONTENDERS = {'neither': [],
              "GradChecker(on_nonfinite='skip')": [dict(type='GradChecker', on_nonfinite='skip')],
              'RecoveryHook': [dict(type='RecoveryHook')]}


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.path = nn.Sequential(convolution(inputs, width, 3, stride), nn.ReLU(True),
                                  convolution(width, width, 3))
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, width, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu_()


def resnet18(base):
    widths = [base, *(base * 2**(number // 2) for number in range(8))]
    return Classifier([convolution(3, base, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1),
                       *map(Block, widths, widths[1:])], widths[-1], 1000)


def runner_for(name, base, batch, side, folder):
    torch.manual_seed(0)
    samples = [{'images': torch.randn(3, side, side), 'labels': n % 10} for n in range(4 * batch)]
    label = f'{list(CONTENDERS).index(name)}_{base}'
    return IterBasedRunnerWithCancel(
        resnet18(base), f'{folder}/{label}', experiment_name=label,
        train_dataloader=dict(dataset=samples, batch_size=batch,
                              sampler=dict(type='InfiniteSampler'),
                              collate_fn=dict(type='default_collate')),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-5)),
        train_cfg=dict(by_epoch=False, max_iters=10**6), log_level='ERROR',
        default_hooks=dict(checkpoint=None, logger=None),
        custom_hooks=[dict(type='AutoResumeHook'), *CONTENDERS[name]])


def measure(base, batch, side, warm_up, rounds):
    """For each contender, its whole steps and the checks in them."""
    steps, checks = ({name: [] for name in CONTENDERS} for _ in range(2))
    order, check = random.Random(0), GradientGate.allows_update
    with tempfile.TemporaryDirectory() as folder:
        runners = {name: runner_for(name, base, batch, side, folder) for name in CONTENDERS}
        for _ in range(warm_up + rounds):
            for name in order.sample(list(CONTENDERS), len(CONTENDERS)):
                with mock.patch.object(GradientGate, 'allows_update', timed(check, checks[name])):
                    timed(runners[name].step, steps[name])()
    return [{name: values[warm_up:] for name, values in times.items()} for times in (steps, checks)]


def main():
    torch.set_num_threads(1)
    # Warm until the loss has its full history.
    narrow, narrow_checks = measure(2, 2, 32, warm_up=150, rounds=200)
    steps, checks = measure(64, 8, 224, warm_up=3, rounds=6)
    added = {}
    for name in list(CONTENDERS)[1:]:
        rest = statistics.median(minus(minus(narrow[name], narrow_checks[name]), narrow['neither']))
        added[name] = [seconds + max(rest, 0) for seconds in checks[name]]
    table(['ResNet-18, 8 images of 224 pixels', f'Added to a step of {summary(steps["neither"])}'],
          [(name, summary(values)) for name, values in added.items()])
    goal('Percent of a step', 100 * ratio(added['RecoveryHook'], steps['neither']), at_most=1)


if __name__ == '__main__':
    main()
