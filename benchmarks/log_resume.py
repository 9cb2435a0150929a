"""What a JSON log of a million rows adds to a resume, in time and in peak memory.

A run is suspended with the rows in its log, and 1,000 more are appended, as a killed launch leaves
them. Each resume is a new process with a real runner, timed from the start of training to its first
step. The peer reads the rows, drops the late ones and writes the rest back. Files are in the page
cache.
"""
import functools
import json
import os
import resource
import signal
import statistics
import tempfile
import time
from pathlib import Path

import torch

from . import _training
from ._report import goal, summary, table
from ._training import Forked, Mlp, build, endless_loader

ROWS, LATE_ROWS, REPEATS = 1_000_000, 1000, 5
_LOG = 'run/vis_data/scalars.json' if _training.ENGINE else 'run.log.json'


def _append(work_dir, count, iteration):
    row = {'mode': 'train', 'epoch': 1, 'iter': iteration, 'step': iteration, 'lr': 1e-3,
           **{f'loss_{number}': 1 / (3 + number) for number in range(5)}}
    with open(work_dir / _LOG, 'a') as file:
        file.writelines(line for line in [json.dumps(row) + '\n'] for _ in range(count))


def _runner(work_dir, act):
    class Act(_training.Hook):
        def before_train_iter(self, runner, **_):
            act(runner)

    return build(work_dir, Mlp(8), endless_loader(torch.randn(64, 16), 4),
                 ['AutoResumeHook', Act()], iters=100)


def _suspend(work_dir, rows, pipe, _):
    def act(runner):
        if runner.iter == 1:
            _append(work_dir, rows, 1)
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        _runner(work_dir, act)[1]()
    finally:
        pipe.send(None)


def _megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _resume(work_dir, pipe, _):
    def act(runner):
        pipe.send((time.perf_counter() - began, _megabytes() - before))
        os._exit(0)

    train = _runner(work_dir, act)[1]
    began, before = time.perf_counter(), _megabytes()
    train()


def _rewrite(work_dir, pipe, _):
    began, before = time.perf_counter(), _megabytes()
    with open(work_dir / _LOG) as file:
        kept = [line for line in file if json.loads(line).get('iter', 0) <= 2]
    with open(work_dir / _LOG, 'w') as file:
        file.writelines(kept)
    pipe.send((time.perf_counter() - began, _megabytes() - before))


def _forked(work, *arguments):
    with Forked(functools.partial(work, *arguments)) as job:
        return job.receive()


def _measure(work, work_dir, repeats):
    size, results = (work_dir / _LOG).stat().st_size, []
    for _ in range(repeats):
        _append(work_dir, LATE_ROWS, 3)
        results.append(_forked(work, work_dir))
        assert (work_dir / _LOG).stat().st_size == size
    return [seconds for seconds, _ in results], max(memory for _, memory in results)


def main():
    import mm_trainhooks  # noqa: F401 - once, for all forks

    with tempfile.TemporaryDirectory(prefix='mm_trainhooks-benchmark-') as folder:
        short, long = Path(folder, 'short'), Path(folder, 'long')
        _forked(_suspend, short, 1)
        _forked(_suspend, long, ROWS)
        megabytes = (long / _LOG).stat().st_size / 1e6
        results = {'A resume, with one row': _measure(_resume, short, REPEATS),
                   'A resume, with a million': _measure(_resume, long, REPEATS),
                   'Reading, filtering and rewriting them, alone': _measure(_rewrite, long, 2)}
        with open(long / _LOG, 'rb+') as file:  # so that the checkpoint's mark no longer fits
            file.seek(-10, os.SEEK_END)
            file.write(b'7')
        results['A resume that has to join them anew'] = _measure(_resume, long, 2)
    print(f'{_training.STACK}; a log of {megabytes:.0f} MB\n')
    table(['Contender', 'Time', 'Peak memory added'],
          [(name, summary(seconds), f'{memory:.0f} MB')
           for name, (seconds, memory) in results.items()])
    few, many = (statistics.median(seconds) for seconds, _ in list(results.values())[:2])
    goal('Seconds that a million rows add', many - few, at_most=1)


if __name__ == '__main__':
    main()
