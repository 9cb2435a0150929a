"""What AutoResumeHook, GradChecker and IterationTimer together add to a step, on the CPU.

There are two small steps, each sized so that stock takes about 2 ms for an iteration, hooks and
logging included: a CNN, and an MLP with so many parameters for its work that reading the gradients
once more is a large part of it. Their 4 samples are loaded in the trainer, so seeding them counts
too; with workers it would not. The contenders take turns of 10 steps, and five turns make one
measurement, which holds one log line and one gradient report.

ResNet-18 trains on 4 images of 224 x 224, with RecommendedHooks, which adds three more hooks.
Two processes that run it may differ by more than the goal, with the layout of their heaps. So four
pairs of processes take turns of one step, and glibc is told to keep its heap. The first ten steps
are left out: they hold what a launch pays once, such as AutoResumeHook's looks at the model in the
first three steps, and the first sanity checks.

Ratios are medians over measurements taken side by side. Each hook alone is the profile of the
three; any of them brings the loop's driver and the scalar history with it.
"""
import contextlib
import ctypes
import functools
import statistics
import time

import torch
from torch import nn

from . import _training
from ._report import goal, summary, table
from ._training import Forked, Mlp, build, endless_loader, take_turns

HOOKS = ['AutoResumeHook', 'GradChecker', 'IterationTimer']
ALL = 'RecommendedHooks'
SMALL_STEP, SMALL_MEASUREMENTS = 0.002, 15
RESNET_PAIRS, RESNET_WARM_UP, RESNET_MEASUREMENTS = 4, 9, 40  # `take_turns` drops one more step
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


def resnet_contender(hooks):
    def build_it(work_dir):
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        return contender(ResNet18, (256, 3, 224, 224), hooks)(work_dir)
    return build_it


def resnet_step():
    hooks, pairs = {'stock': [], ALL: [ALL]}, range(RESNET_PAIRS)
    turns = take_turns({(name, pair): resnet_contender(hooks[name])
                        for pair in pairs for name in hooks},
                       steps=1, turns=RESNET_WARM_UP + RESNET_MEASUREMENTS)
    by_pair = [{name: turns[name, pair][RESNET_WARM_UP:] for name in hooks} for pair in pairs]
    times = {name: [seconds for pair in by_pair for seconds in pair[name]] for name in hooks}
    _show('ResNet-18', times)
    print('Each pair of processes:', ', '.join(f'{_paired(pair, ALL):.3f}' for pair in by_pair))
    goal(f'{ALL} over stock, ResNet-18', _paired(times, ALL), at_most=1.02)
    print()


class Outside(_training.Hook):
    """The CPU time of each step, and its part outside forward, backward and the update."""

    def __init__(self):
        self.steps, self._inside, self._began = [], 0, time.process_time()

    def timed(self, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            began = time.process_time()
            result = function(*args, **kwargs)
            self._inside += time.process_time() - began
            return result
        return call

    def after_train_iter(self, runner, **_):
        whole = time.process_time() - self._began
        self.steps.append((whole, whole - self._inside))
        if len(self.steps) == 13:
            raise SystemExit
        self._inside, self._began = 0, time.process_time()


def _time_outside(hooks, pipe, folder):
    watch = Outside()
    for owner, name in ((ResNet18, 'forward'), (torch.autograd, 'backward'),
                        (torch.optim.SGD, 'step')):
        setattr(owner, name, watch.timed(getattr(owner, name)))
    runner, train = contender(ResNet18, (64, 3, 224, 224), hooks)(folder)
    runner.register_hook(watch, 'LOWEST')
    with contextlib.suppress(SystemExit):
        train()
    pipe.send(list(zip(*watch.steps[1:])))


def resnet_profile():
    """Steadier on a shared machine. It misses what hooks on tensors add to backward."""
    seen = {}
    for name, hooks in (('stock', []), (ALL, [ALL])):
        with Forked(functools.partial(_time_outside, hooks)) as job:
            seen[name] = job.receive()
    table(['ResNet-18, CPU time', 'Step', 'Outside the model and the update'],
          [(name, *map(summary, times)) for name, times in seen.items()])
    added = statistics.median(seen[ALL][1]) - statistics.median(seen['stock'][1])
    goal(f'{ALL} over stock, by that part', 1 + added / statistics.median(seen['stock'][0]),
         at_most=1.02)


def main():
    import mm_trainhooks  # noqa: F401 - once, for all forks

    print(f'{_training.STACK}\n')
    small_step({f'CNN on {size} x {size}': (SmallCnn, (256, 3, size, size))
                for size in (16, 24, 32, 40, 48, 56, 64)})
    small_step({f'MLP of width {width}': (functools.partial(Mlp, width), (4096, 16))
                for width in (256, 320, 384, 448, 512, 576, 640, 704)})
    resnet_step()
    resnet_profile()


if __name__ == '__main__':
    main()
