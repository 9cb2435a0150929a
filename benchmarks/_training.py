"""Real runners of the installed stack, in forked processes that take turns on the machine."""
import contextlib
import importlib.util
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import types
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
warnings.simplefilter('ignore')
torch.optim.SGD([torch.zeros(1)], lr=1).zero_grad()  # its late imports, once for all forks

ENGINE = os.environ.get('TEST_STACK') != 'legacy' and bool(importlib.util.find_spec('mmengine'))
if ENGINE:
    import matplotlib.backends.backend_agg  # noqa: F401 - each runner would import these anew
    import matplotlib.figure  # noqa: F401
    import mmengine as stack
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    stack.runner.runner.collect_env = dict  # half a second of asking compilers their versions
    stack.runner.runner.get_device = lambda: 'cpu'
else:
    import mmcv as stack
    from mmcv.runner import Hook, build_runner

    BaseModel = nn.Module
    # It sleeps for 2 s in every epoch, which would hide any difference.
    stack.runner.epoch_based_runner.time = types.SimpleNamespace(
        sleep=lambda seconds: None, time=time.time)

STACK = f'{stack.__name__} {stack.__version__}, torch {torch.__version__}, one CPU thread'
_FORK = multiprocessing.get_context('fork')


class Model(BaseModel):
    """`net(batch)` gives a dict of losses."""

    def __init__(self, net):
        super().__init__()
        self.net = net
        self.data_preprocessor = _AsItIs()

    def forward(self, batch, mode='loss'):
        return self.net(batch)

    if not ENGINE:
        def train_step(self, batch, optimizer):
            loss, log_vars = self._parse_losses(self(batch))
            return {'loss': loss, 'log_vars': log_vars, 'num_samples': 1}

        def _parse_losses(self, losses):
            loss = sum(value.mean() for name, value in losses.items() if 'loss' in name)
            return loss, {name: value.item() for name, value in {**losses, 'loss': loss}.items()}


class _AsItIs(nn.Module):
    def forward(self, data, training=False):
        return {'batch': data}


class Mlp(nn.Module):
    def __init__(self, width, depth=3):
        super().__init__()
        hidden = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.ReLU())]
        self.layers = nn.Sequential(nn.Linear(16, width), *hidden, nn.Linear(width, 1))

    def forward(self, batch):
        return {'loss_fit': self.layers(batch).square().mean()}


def endless_loader(dataset, batch_size, **arguments):
    if ENGINE:
        sampler = stack.dataset.InfiniteSampler(dataset, seed=0)
    else:
        from mm_trainhooks import InfiniteSkipIterationSampler
        sampler = InfiniteSkipIterationSampler(dataset, seed=0)
    return DataLoader(dataset, batch_size, sampler=sampler, **arguments)


def build(work_dir, net, loader, hooks, iters=None, epochs=None, **engine_arguments):
    """A runner with its stack's usual hooks, and the function that trains it."""
    import mm_trainhooks  # noqa: F401 - registers the hooks

    hooks = [dict(type=hook) if isinstance(hook, str) else hook for hook in hooks]
    if ENGINE:
        runner = Runner(**{**dict(
            model=Model(net), work_dir=str(work_dir), train_dataloader=loader,
            train_cfg=(dict(by_epoch=True, max_epochs=epochs) if epochs
                       else dict(by_epoch=False, max_iters=iters)),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-3, momentum=0.9)),
            default_hooks=dict(checkpoint=None, logger=dict(type='LoggerHook', interval=50)),
            log_processor=dict(by_epoch=bool(epochs)), custom_hooks=hooks,
            randomness=dict(seed=0)), **engine_arguments})
        return runner, runner.train
    model, logger = Model(net), logging.Logger('benchmark')
    logger.addHandler(logging.StreamHandler())
    runner = build_runner(
        dict(type='EpochBasedRunner', max_epochs=epochs) if epochs
        else dict(type='IterBasedRunner', max_iters=iters),
        dict(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9),
             work_dir=str(work_dir), logger=logger, meta=dict(seed=0)))
    runner.register_training_hooks(
        dict(policy='fixed'), dict(grad_clip=None), None,
        dict(interval=50, hooks=[dict(type='TextLoggerHook')]), custom_hooks_config=hooks)
    return runner, lambda: runner.run([loader], [('train', 1)])


class Forked:
    """Calls `work(pipe, folder)` in a child whose output is shown only if it fails."""

    def __init__(self, work):
        self._folder = tempfile.TemporaryDirectory(prefix='mm_trainhooks-benchmark-')
        self._log = Path(self._folder.name, 'output')
        self.pipe, theirs = _FORK.Pipe()
        sys.stdout.flush()
        self._process = _FORK.Process(target=self._run, args=(work, theirs))
        self._process.start()
        theirs.close()

    def _run(self, work, pipe):
        self.pipe.close()
        descriptor = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        try:
            work(pipe, Path(self._folder.name, 'work'))
        except Exception:
            pipe.send(RuntimeError(f'{self._log.read_text()[-2000:]}\n{traceback.format_exc()}'))

    def receive(self):
        answer = self.pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._process.join(0 if failure else 30)
        self._process.kill()
        self._folder.cleanup()


class Turns(Hook):
    """Trains `steps` iterations each time it is told to, and answers with their mean time."""

    def __init__(self, pipe, steps):
        self._pipe, self._steps = pipe, steps
        self._count, self._began = 0, time.perf_counter()

    def after_train_iter(self, runner, **_):
        self._count += 1
        if self._count % self._steps == 0:
            self._pipe.send((time.perf_counter() - self._began) / self._steps)
            if not self._pipe.recv():
                sys.exit()
            self._began = time.perf_counter()


def take_turns(contenders, steps, turns):
    """Seconds a step, for each turn of each contender but its first, which warms it up.

    A contender is a function of a work dir that returns what `build` does. Only one trains at a
    time and their order rotates, so that all meet the same noise.
    """
    def work(contender):
        def train(pipe, work_dir):
            runner, run = contender(work_dir)
            runner.register_hook(Turns(pipe, steps), 'LOWEST')
            run()
        return train

    times = {name: [] for name in contenders}
    with contextlib.ExitStack() as cleanup:
        jobs = []
        for name, contender in contenders.items():
            jobs.append((name, cleanup.enter_context(Forked(work(contender)))))
            jobs[-1][1].receive()
        for _ in range(turns):
            jobs.append(jobs.pop(0))
            for name, job in jobs:
                job.pipe.send(True)
                times[name].append(job.receive())
        for _, job in jobs:
            job.pipe.send(False)
    return times
