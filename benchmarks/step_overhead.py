"""What AutoResumeHook, GradChecker and IterationTimer together add to a step, on the CPU.

There are two small steps, each sized so that stock takes about 2 ms for an iteration, hooks and
logging included: a CNN, and an MLP with so many parameters for its work that reading the gradients
once more is a large part of it. Their 4 samples are loaded in the trainer, so seeding them counts
too; with workers it would not. The contenders take turns of 10 steps, and five turns make one
measurement, which holds one log line and one gradient report.

ResNet-18 trains on 4 images of 224 x 224. Two processes that run it differ by more than the goal,
with the layout of their heaps. So the contenders alternate in one process, on one network, and
glibc is told to keep its heap. A measurement is the mean of 2 steps after a first one, and holds
neither a log line nor a gradient report.

Ratios are medians over measurements taken side by side. Each hook alone is the profile of the
three; any of them brings the loop's driver and the scalar history with it.
"""
import contextlib
import ctypes
import functools
import gc
import statistics
import time

import torch
from torch import nn

from . import _training
from ._report import goal, summary, table
from ._training import Forked, Mlp, build, endless_loader, take_turns

HOOKS = ['AutoResumeHook', 'GradChecker', 'IterationTimer']
SMALL_STEP, SMALL_MEASUREMENTS, RESNET_MEASUREMENTS = 0.002, 15, 18
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _convolution(inputs, outputs, size, stride):
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
            nn.BatchNorm2d(outputs)]


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *_convolution(3, 16, 3, 1), nn.ReLU(True), *_convolution(16, 32, 3, 2), nn.ReLU(True),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, images):
        return {'loss_fit': self.layers(images).square().mean()}


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(*_convolution(inputs, outputs, 3, stride), nn.ReLU(True),
                                    *_convolution(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*(_convolution(inputs, outputs, 1, 2) if stride > 1 else ()))

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.layers = nn.Sequential(
            *_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1),
            *map(Residual, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))

    def forward(self, images):
        return {'loss_cls': nn.functional.cross_entropy(self.layers(images),
                                                        torch.randint(1000, (len(images),)))}


def contender(net, shape, hooks):
    return lambda work_dir: build(work_dir, net(), endless_loader(torch.randn(shape), 4), hooks,
                                  iters=10**6)


def _paired(times, name):
    return statistics.median(ours / stock for ours, stock in zip(times[name], times['stock']))


def _show(title, times):
    table([title, 'Step', 'Over stock'],
          [(name, summary(seconds), f'{_paired(times, name):.3f}')
           for name, seconds in times.items()])


def _nearest_to_a_small_step(choices):
    times = take_turns({name: contender(net, shape, []) for name, (net, shape) in choices.items()},
                       steps=10, turns=20)
    return min(times, key=lambda name: abs(min(times[name]) - SMALL_STEP))


def small_step(choices):
    title = _nearest_to_a_small_step(choices)
    hooks = {'stock': [], **{hook: [hook] for hook in HOOKS}, 'all three': HOOKS}
    turns = take_turns({name: contender(*choices[title], each) for name, each in hooks.items()},
                       steps=10, turns=5 * SMALL_MEASUREMENTS)
    times = {name: [statistics.mean(seconds[first:first + 5])
                    for first in range(0, len(seconds), 5)] for name, seconds in turns.items()}
    _show(title, times)
    goal(f'All three over stock, {title}', _paired(times, 'all three'), at_most=1.2)
    print()


class Stopwatch(_training.Hook):
    def __init__(self):
        self.ends = []

    def after_train_iter(self, runner, **_):
        self.ends.append(time.perf_counter())
        if len(self.ends) == 3:
            raise SystemExit


def _alternate_on_one_resnet(pipe, folder):
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    net, contenders = ResNet18(), [('stock', []), ('all three', HOOKS)]
    times = {name: [] for name, _ in contenders}
    for number in range(RESNET_MEASUREMENTS):
        for name, hooks in contenders:
            runner, train = contender(lambda: net, (16, 3, 224, 224), hooks)(
                folder / f'{name} {number}')
            watch = Stopwatch()
            runner.register_hook(watch, 'LOWEST')
            with contextlib.suppress(SystemExit):
                train()
            times[name].append((watch.ends[-1] - watch.ends[0]) / 2)
            del runner, train
            gc.collect()  # its optimizer's state
        contenders.reverse()
    pipe.send(times)


def resnet_step():
    with Forked(_alternate_on_one_resnet) as job:
        times = job.receive()
    _show('ResNet-18', times)
    goal('All three over stock, ResNet-18', _paired(times, 'all three'), at_most=1.02)


def main():
    import mm_trainhooks  # noqa: F401 - once, for all forks

    print(f'{_training.STACK}\n')
    small_step({f'CNN on {size} x {size}': (SmallCnn, (256, 3, size, size))
                for size in (16, 24, 32, 40, 48, 56, 64)})
    small_step({f'MLP of width {width}': (functools.partial(Mlp, width), (4096, 16))
                for width in (256, 320, 384, 448, 512, 576, 640, 704)})
    resnet_step()


if __name__ == '__main__':
    main()
