"""A step whose fetch, in the trainer, takes as long as its compute.

The compute is a sleep, as when the host waits for a GPU; no copy to a device is measured. It is
set to the fetch time that a first run finds. 2 workers send batches of 64 small tensors, as data
samples have, and the trainer takes each over as a block of shared memory. More workers don't
shorten this.

The contenders alternate, and each measurement is a launch of its own, because a run that waited for
its turn would fetch meanwhile. It is the mean of 20 steps, after 20 others.
"""
import statistics
import time

import torch
from torch import nn

from . import _training
from ._report import goal, ratio, summary, table
from ._training import Forked, Turns, build, endless_loader

STEPS, LAUNCHES, WORKERS = 20, 3, 2


class Samples:
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        return [torch.ones(16) for _ in range(16)]


class Waiting(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.weight = seconds, nn.Parameter(torch.ones(()))

    def forward(self, batch):
        time.sleep(self.seconds)
        return {'loss_fit': self.weight * 0}


def _step_seconds(samples, workers, hooks, compute):
    def work(pipe, work_dir):
        loader = endless_loader(samples, 4, num_workers=workers, collate_fn=list)
        runner, train = build(work_dir, Waiting(compute), loader, hooks, iters=10**6)
        runner.register_hook(Turns(pipe, STEPS), 'LOWEST')
        train()

    with Forked(work) as job:
        job.pipe.send(True)
        job.pipe.send(False)
        job.receive()
        return job.receive()


def main():
    import mm_trainhooks  # noqa: F401 - once, for all forks

    print(f'{_training.STACK}\n')
    fetch = _fetch_seconds(Samples(), WORKERS)
    contenders = {'stock': [], 'PrefetchHook': ['PrefetchHook']}
    times = {name: [] for name in contenders}
    for _ in range(LAUNCHES):
        for name, hooks in contenders.items():
            times[name].append(_step_seconds(Samples(), WORKERS, hooks, fetch))
    table([f'Receiving and compute take {fetch * 1e3:.3g} ms each', 'Step'],
          [(name, summary(seconds)) for name, seconds in times.items()])
    goal('Stock over ours', ratio(times['stock'], times['PrefetchHook']), at_least=1.6)


def _fetch_seconds(samples, workers):
    batches = iter(endless_loader(samples, 4, num_workers=workers, collate_fn=list))
    seconds = []
    for _ in range(15):
        time.sleep(0.04)  # until the worker is ahead
        began = time.perf_counter()
        next(batches)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


if __name__ == '__main__':
    main()
