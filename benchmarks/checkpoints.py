"""What saving costs, with 500 MB and with 50 MB of state (half weights, half momentum).

All contenders save the state of one real runner, in turns, to the same disk. A stall is the time
for which training stands still. The first round, which allocates our buffers, is shown apart.
From signal to durable file: a new process for each try sends itself SIGTERM as a step begins; the
clock stops when `train()` raises SystemExit. Extra memory is the peak resident size during the
first save, less the size before it.
"""
import contextlib
import multiprocessing
import os
import re
import shutil
import signal
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from mmengine.hooks import CheckpointHook, Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mm_trainhooks
from mm_trainhooks.run.events import Listener
from mm_trainhooks.stopping.supervisor import Supervisor

from ._report import goal, ratio, summary, table

ROUNDS = 5
TENSORS = 100


class Ballast(BaseModel):
    def __init__(self, megabytes):
        super().__init__()
        size = megabytes * 10**6 // (2 * 4 * TENSORS)
        self.weights = torch.nn.ParameterList(torch.randn(size) for _ in range(TENSORS))

    def forward(self, x, mode):
        return {'loss': sum(weight.sum() for weight in self.weights) * 1e-9}


def build(megabytes, folder, hook):
    return Runner(
        Ballast(megabytes), folder, log_level='ERROR',
        train_dataloader=torch.utils.data.DataLoader([{'x': 0.0}] * 100),
        train_cfg=dict(by_epoch=False, max_iters=99),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.9)),
        default_hooks=dict(checkpoint=CheckpointHook(1000, by_epoch=False, max_keep_ckpts=2)),
        custom_hooks=[mm_trainhooks.AutoResumeHook(save_every=None), hook])


def timed(function):
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def resident(field):
    return 1024 * int(re.search(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[1])


def state_of(runner):
    return {'model': runner.model.state_dict(), 'optimizer': runner.optim_wrapper.state_dict()}


def bare_save(runner):
    path = Path(runner.work_dir) / 'bare.pth'
    with open(path, 'wb') as file:
        seconds, _ = timed(lambda: (torch.save(state_of(runner), file), file.flush(),
                                    os.fsync(file.fileno())))
    path.unlink()
    return seconds


class Stalls(Listener, Hook):
    def __init__(self):
        self.seconds = {'ours': [], 'stock': [], 'async_save': []}

    def on_safe_point(self, run, between_steps):
        step, saver = run.position.iter, run.shared(Supervisor).saver
        if step < 2:
            return
        if step == 2:
            Path('/proc/self/clear_refs').write_text('5')
            self.before = resident('VmRSS')
        self.seconds['ours'].append(timed(saver.save_in_background)[0])
        saver.durable_at_this_iteration()  # waits for the write
        if step == 2:
            self.extra = resident('VmHWM') - self.before
            return
        stock = next(hook for hook in run.hooks if isinstance(hook, CheckpointHook))
        self.seconds['stock'].append(timed(lambda: stock._save_checkpoint(run.runner))[0])
        os.sync()
        seconds, future = timed(lambda: dcp.async_save(
            state_of(run.runner), checkpoint_id=run.work_dir / 'dcp', no_dist=True))
        future.result()
        shutil.rmtree(run.work_dir / 'dcp')
        self.seconds['async_save'].append(seconds)
        if step == 2 + ROUNDS:
            raise SystemExit


def stalls(megabytes, folder):
    hook = Stalls()
    with contextlib.suppress(SystemExit):
        build(megabytes, folder, hook).train()
    return hook.seconds, hook.extra


class Signal(Hook):
    def __init__(self, bare_first):
        self.bare_first = bare_first

    def before_train_iter(self, runner, **_):
        if runner.iter == 3 and self.bare_first:
            self.bare = bare_save(runner)
        self.began = time.perf_counter()
        if runner.iter == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_train_iter(self, runner, **_):
        self.step = time.perf_counter() - self.began


def suspension(megabytes, folder, bare_first):
    hook = Signal(bare_first)
    runner = build(megabytes, folder, hook)
    with contextlib.suppress(SystemExit):
        runner.train()
    total = time.perf_counter() - hook.began
    return total, hook.step, hook.bare if bare_first else bare_save(runner)


def in_new_process(function, megabytes, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        receiver, sender = multiprocessing.Pipe(False)
        process = multiprocessing.get_context('fork').Process(
            target=lambda: sender.send(function(megabytes, folder, *arguments)))
        process.start()
        sender.close()
        result = receiver.recv()
        process.join()
    os.sync()
    return result


def main():
    warnings.simplefilter('ignore')
    for megabytes in (500, 50):
        seconds, extra = in_new_process(stalls, megabytes)
        first, *ours = seconds['ours']
        total, step, bare = zip(*(in_new_process(suspension, megabytes, number % 2)
                                  for number in range(ROUNDS + 1)))
        table([f'{megabytes} MB', 'Time'], [
            ['Stall: ours', summary(ours)],
            ['Stall: ours, the first save', f'{first * 1e3:.0f} ms'],
            ['Stall: stock CheckpointHook', summary(seconds['stock'])],
            ['Stall: async_save', summary(seconds['async_save'])],
            ['From signal to durable file', summary(total)],
            ['One step', summary(step)],
            ['torch.save with fsync', summary(bare)]])
        if megabytes == 50:  # it shows how the times grow; the goals are for a large state
            continue
        goal('Our stall over stock', ratio(ours, seconds['stock']), at_most=0.1)
        goal('Our stall over async_save', ratio(ours, seconds['async_save']), at_most=1)
        goal('Extra memory over the state', extra / (megabytes * 1e6), at_most=1.1)
        goal('Signal to file, less one step, over a bare save',
             (statistics.median(total) - statistics.median(step)) / statistics.median(bare),
             at_most=1.2)
        print()


if __name__ == '__main__':
    main()
