"""What the hooks cost and gain on a GPU, with ResNet-50 under AMP in a real MMEngine runner.

- Steps: the batch is on the device already. Contenders take turns, 20 steps at a time.
- Prefetch: 4 workers send batches of 39 MB, which have to be copied to the device. Each contender
  has a launch of its own, because a run that waited for its turn would fetch meanwhile.
- Saving: the time for which training stands still, from an idle device. Our first save, which
  allocates the pinned buffers, is left out.
"""
import os

# Any other way to ask for a GPU starts CUDA here, and then no forked runner can use it.
os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'

import functools
import sys
import time

import mmengine.runner.runner
import torch
from mmengine.hooks import CheckpointHook, Hook
from torch import nn

from mm_trainhooks.run.events import Listener
from mm_trainhooks.stopping.supervisor import Supervisor

from . import _training
from ._report import ratio, summary, table
from ._training import Forked, Turns, build, endless_loader, take_turns
from .grad_checker import resnet50

DEVICE = 'cuda'
WIDTH, BATCH, SIDE, WORKERS = 64, 64, 224, 4
STEPS, TURNS = 20, 7
THREE_HOOKS = ['AutoResumeHook', 'GradChecker', 'IterationTimer']


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = resnet50(WIDTH)

    def forward(self, batch):
        return self.classifier(*(part.to(DEVICE, non_blocking=True) for part in batch), 'loss')


def runner_with(hooks, work_dir, workers=0, pin_memory=False, **arguments):
    mmengine.runner.runner.get_device = lambda: DEVICE
    batch = [torch.randn(BATCH, 3, SIDE, SIDE), torch.arange(BATCH)]
    if workers:
        loader = endless_loader(list(zip(*batch)), BATCH, num_workers=workers,
                                pin_memory=pin_memory)
    else:
        batch = [part.to(DEVICE) for part in batch]
        loader = endless_loader(range(BATCH), 1, collate_fn=lambda _: batch)
    return build(work_dir, Net(), loader, hooks, iters=10**6, optim_wrapper=dict(
        type='AmpOptimWrapper', optimizer=dict(type='SGD', lr=1e-3, momentum=0.9)), **arguments)


def steps():
    return take_turns({name: functools.partial(runner_with, hooks) for name, hooks in {
        'stock': [], ', '.join(THREE_HOOKS): THREE_HOOKS, 'GradChecker': ['GradChecker']}.items()},
        STEPS, TURNS)


def _unbroken_steps(hooks, pin_memory):
    def work(pipe, work_dir):
        runner, train = runner_with(hooks, work_dir, WORKERS, pin_memory)
        runner.register_hook(Turns(pipe, STEPS), 'LOWEST')
        train()

    with Forked(work) as job:
        for go_on in (*[True] * TURNS, False):
            job.pipe.send(go_on)
        return [job.receive() for _ in range(1 + TURNS)][1:]


def prefetch():
    return {'stock': _unbroken_steps([], False),
            'stock, pin_memory=True': _unbroken_steps([], True),
            'PrefetchHook': _unbroken_steps(['PrefetchHook'], False)}


class Stalls(Listener, Hook):
    def __init__(self, pipe):
        self._pipe = pipe
        self._seconds = {'stock': [], 'ours': []}

    def on_safe_point(self, run, between_steps):
        if run.position.iter < STEPS:  # until the loss scale has settled, and there is momentum
            return
        saver = run.shared(Supervisor).saver
        stock = next(hook for hook in run.hooks if isinstance(hook, CheckpointHook))
        for name, save in (('ours', saver.save_in_background),
                           ('stock', lambda: stock._save_checkpoint(run.runner))):
            torch.cuda.synchronize()
            began = time.perf_counter()
            save()
            self._seconds[name].append(time.perf_counter() - began)
            saver.durable_at_this_iteration()  # waits for the write
        if len(self._seconds['ours']) > TURNS:
            self._pipe.send({name: seconds[1:] for name, seconds in self._seconds.items()})
            sys.exit()


def stalls():
    def work(pipe, work_dir):
        stock = CheckpointHook(10**6, by_epoch=False, max_keep_ckpts=2)
        runner_with(['AutoResumeHook', Stalls(pipe)], work_dir,
                    default_hooks=dict(checkpoint=stock))[1]()

    with Forked(work) as job:
        return job.receive()


def main():
    with Forked(lambda pipe, _: pipe.send(torch.cuda.get_device_name())) as job:
        print(f'{_training.STACK}, {job.receive()}\n')
    for title, measure in (('Step', steps), ('Step and fetch', prefetch), ('Save stall', stalls)):
        times = measure()
        table([title, 'Time', 'Over stock'],
              [(name, summary(seconds), f'{ratio(seconds, times["stock"]):.3g}')
               for name, seconds in times.items()])


if __name__ == '__main__':
    main()
