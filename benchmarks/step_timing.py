"""What timing and idle profilers add to a step, and what a million iterations of records take.

Cost: a one-layer model on ready-made batches, under MMEngine's runner with its default hooks
(less IterTimerHook, which is a contender) logging every 50 iterations, so that a step is little
but overhead. Each contender has a runner in a thread of its own, and they take turns of 50 steps,
one at a time; a figure is the mean step of a turn less that of the plain runner in the same round.
A second plain runner shows the noise, and a hook that does nothing what it costs to attach this
package at all. The profilers are measured after their window.

Size: inside a real launch, IterationTimer's clock and recorder are sent the events of a million
iterations directly, without the model.
"""
import logging
import random
import resource
import statistics
import tempfile
import threading
import time
from pathlib import Path

import mmengine.runner.runner
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

from mm_trainhooks import IterationTimer
from mm_trainhooks.base import units
from mm_trainhooks.run.events import Listener, Position, Step
from mm_trainhooks.stacks.engine.hook import EngineHook
from mm_trainhooks.stacks.registration import adapt
from mm_trainhooks.timing import records
from mm_trainhooks.timing.clock import PhaseClock
from mm_trainhooks.timing.recorder import Recorder

from ._report import goal, summary, table

ROUNDS, TURN = 60, 50
CLOCK = time.perf_counter
CONTENDERS = {
    'nothing (the noise)': [],
    "MMEngine's IterTimerHook": [dict(type='IterTimerHook')],
    'a hook of ours that does nothing': [adapt(Listener, EngineHook, __name__)()],
    'IterationTimer': [dict(type='mm_trainhooks.IterationTimer')],
    "MMEngine's ProfilerHook, idle": [dict(type='ProfilerHook', by_epoch=False, profile_times=1)],
    'RuntimeProfiler, idle': [dict(type='mm_trainhooks.RuntimeProfiler')],
    'RuntimeProfilerV2, idle': [dict(type='mm_trainhooks.RuntimeProfilerV2', active=1)],
}


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, mode):
        return {'loss': self.layer(x).square().mean()}


class Turns(Hook):
    priority = 'LOWEST'

    def __init__(self):
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.started = self.step = 0

    def after_train_iter(self, runner, batch_idx, **_):
        if (batch_idx + 1) % TURN == 0:
            self.step = (CLOCK() - self.started) / TURN
            self.done.release()
            self.go.acquire()
            self.started = CLOCK()

    def wait(self):
        assert self.done.acquire(timeout=120), 'a runner has failed'

    def take(self):
        self.go.release()
        self.wait()
        return self.step


def train(work_dir, hooks, steps):
    runner = Runner(
        Model(), work_dir, train_cfg=dict(by_epoch=True, max_epochs=1),
        train_dataloader=torch.utils.data.DataLoader([{'x': torch.ones(2, 4)}] * steps, None),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-3)), log_level='ERROR',
        default_hooks=dict(timer=None, checkpoint=None, sampler_seed=None,
                           logger=dict(type='LoggerHook', interval=50)),
        custom_hooks=hooks, experiment_name=f'{time.monotonic_ns()}')
    runner.logger.setLevel(logging.INFO)  # the lines go to the log file, as they would
    runner.logger.handlers[-1].setLevel(logging.INFO)
    runner.train()


def cost(folder):
    with torch.profiler.profile():
        pass  # its first use has to be in the main thread
    runners, threads = {}, []
    for name, hooks in {None: [], **CONTENDERS}.items():
        runners[name] = turns = Turns()
        threads.append(threading.Thread(target=train, daemon=True, args=(
            f'{folder}/{len(threads)}', [*hooks, turns], (ROUNDS + 1) * TURN)))
        threads[-1].start()
        turns.wait()  # the first turn is not timed
    plain, added = [], {name: [] for name in CONTENDERS}
    for number in range(ROUNDS):
        seconds = {name: runners[name].take()
                   for name in random.Random(number).sample(list(runners), len(runners))}
        plain.append(seconds[None])
        for name in CONTENDERS:
            added[name].append(seconds[name] - seconds[None])
    for turns, thread in zip(runners.values(), threads):
        turns.go.release()
        thread.join()
    print(f'A plain step takes {summary(plain)}.\n')
    table(['hook', 'added to a step'], [[name, summary(added[name])] for name in CONTENDERS])
    goal('IterationTimer, ms a step', 1e3 * statistics.median(added['IterationTimer']), at_most=0.1)


class MillionIterations(IterationTimer):
    def on_step_end(self, run, step):
        clock, recorder = run.shared(PhaseClock), run.shared(Recorder)
        self.rows, before = [], resident_bytes()
        for iteration in range(2, 10**6 + 1):
            step = Step(run.position)
            for phase in ('data', 'to_device', 'forward', 'loss', 'backward', 'optimizer', 'hooks'):
                clock.on_phase(run, phase)
            run.position = Position(iteration, 0, iteration)
            clock.on_step_end(run, step)
            recorder.on_step_end(run, step)
            if iteration in (10**4, 10**5, 10**6):
                recorder.write()
                self.rows.append([f'{iteration:,}', units.size(resident_bytes() - before),
                                  units.size(records.rank_path(run.work_dir, 0).stat().st_size)])


def resident_bytes():
    return int(Path('/proc/self/statm').read_text().split()[1]) * resource.getpagesize()


def size():
    hook = MillionIterations()
    with tempfile.TemporaryDirectory() as work_dir:
        train(work_dir, [hook], 1)
    table(['iterations', 'growth of the process', 'on disk'], hook.rows)


def main():
    torch.set_num_threads(1)
    mmengine.runner.runner.collect_env = dict  # half a second for each runner
    size()  # first, while the process has no freed memory to grow into
    with tempfile.TemporaryDirectory() as folder:
        cost(folder)


if __name__ == '__main__':
    main()
