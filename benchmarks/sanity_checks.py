"""What SanityCheckHook adds to a run of ResNet-18 that has 1,000 steps, on the CPU.

Two runs differ by more than the goal, so the hook's time is measured inside one run: all of its
events, and the step probe's. The model's own time is that of a step on 4 images of 224 x 224,
measured in the same process. To keep this short, the 1,000 steps themselves train on 2 images
of 32 x 32, which leaves the hook's work as it is: it depends on the layers, not on the images.
All times are CPU times. The model names a file of pretrained weights, and is not validated.
"""
import statistics
import time
from collections import Counter

import torch

from . import _training
from ._report import goal, table
from ._training import Forked, build, endless_loader
from .step_overhead import ResNet18

STEPS = 1000


def _timed(function, seconds, name, depth):
    def timed(*args, **kwargs):
        depth.append(name)
        start = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            depth.pop()
            if not depth:
                seconds[name] += time.process_time() - start
    return timed


def _full_size_step():
    net, images, times = ResNet18(), torch.randn(4, 3, 224, 224), []
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    for _ in range(6):
        start = time.process_time()
        optimizer.zero_grad()
        net(images)['loss_cls'].backward()
        optimizer.step()
        times.append(time.process_time() - start)
    return statistics.median(times[1:])


def _measure(pipe, folder):
    from mm_trainhooks.run import probe
    from mm_trainhooks.sanity.inspector import Inspector

    seconds, depth = Counter(), []
    for name, method in list(vars(Inspector).items()):
        if name.startswith('on_') or name == 'allows_update':
            part = 'Before the first step' if name == 'on_epoch_ready' else 'Checks in steps'
            setattr(Inspector, name, _timed(method, seconds, part, depth))
    tap = probe.tap
    probe.tap = lambda patches, target, name, *callbacks: tap(patches, target, name, *(
        each and _timed(each, seconds, 'Step probe', depth) for each in callbacks))

    net = ResNet18()
    folder.mkdir(parents=True, exist_ok=True)
    net.pretrained = str(folder / 'pretrained.pth')
    torch.save(net.state_dict(), net.pretrained)
    _, train = build(folder, net, endless_loader(torch.randn(64, 3, 32, 32), 2),
                     [dict(type='SanityCheckHook', strict=True)], iters=STEPS)
    start = time.process_time()
    train()
    pipe.send((seconds, time.process_time() - start, _full_size_step()))


def main():
    print(f'{_training.STACK}\n')
    with Forked(_measure) as job:
        seconds, small_run, step = job.receive()
    ours = sum(seconds.values())
    table(['Part', f'In {STEPS:,} steps'],
          [*((name, f'{value * 1e3:.0f} ms') for name, value in seconds.items()),
           ('The run, on 2 images of 32 x 32', f'{small_run:.0f} s'),
           ('The steps, on 4 images of 224 x 224', f'{step * STEPS:.0f} s')])
    goal('Added, in percent, at 32 x 32', 100 * ours / (small_run - ours), at_most=1)
    goal('Added, in percent, at 224 x 224', 100 * ours / (step * STEPS), at_most=1)


if __name__ == '__main__':
    main()
