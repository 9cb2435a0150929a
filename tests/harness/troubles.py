"""Faults that belong to an iteration or a sample, and so recur in every launch.

    job = troubled(tmp_path, dict(raises=[5], corrupt=[7]), ranks=2)

With several ranks, faults of the net strike rank 1 alone.
"""
import errno
import faulthandler
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import Sampler

from mm_trainhooks.base.ranks import rank_and_size
from mm_trainhooks.recovery import ledger

from . import toy
from .jobs import Job
from .options import STACK

_runners = []


def planned(fault):
    return json.loads(os.environ.get('TROUBLE', '{}')).get(fault, [])


def iteration():
    return _runners[0].iter + 1


def due(fault):
    rank, size = rank_and_size()
    return rank == size - 1 and iteration() in planned(fault)


def plan(**faults):
    return {'TROUBLE': json.dumps({name: list(each) for name, each in faults.items()})}


class Net(toy.Net):
    def forward(self, x, y):
        if due('raises'):
            raise ValueError('matrix contains invalid numeric entries')
        if due('out_of_memory'):
            raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')
        if due('device'):
            raise RuntimeError('cuda runtime error (719) : unspecified launch failure')
        if due('empty_cloud'):
            raise RuntimeError('CUDA error: invalid configuration argument')
        if due('exits'):
            sys.exit('the loss is out of range')
        if due('aborts'):
            os.abort()
        if due('preempted'):
            os.kill(os.getpid(), signal.SIGTERM)
        if due('killed') or due('preempted'):
            os.kill(os.getpid(), signal.SIGKILL)
        while due('spins'):
            pass
        losses = super().forward(x * float('nan') if due('nan') else x, y)
        if due('ruin'):  # a gradient that is finite, and far too large
            bias = self.head.bias
            losses['loss_cls'] = losses['loss_cls'] - 1e5 * (bias - bias.detach())[0]
        if planned('late'):
            on = iteration() >= planned('late')[0]
            losses['loss_late'] = on * (20 + 0.01 * self.head.weight.square().sum())
        return losses


class Decode:
    def __call__(self, results):
        index, filename = results['index'], results['img_path']
        if index in planned('corrupt'):
            raise OSError(f'image file is truncated ({len(filename)} bytes not processed)')
        if index in planned('deadly'):
            os.kill(os.getpid(), signal.SIGSEGV)
        if index in planned('endless'):
            time.sleep(600)
        if index in planned('mounted') and Path(os.environ['TOY_TRACE']).with_name('away').exists():
            raise OSError(errno.ENOENT, 'No such file or directory', filename)
        if index in planned('flaky'):
            mark = Path(os.environ['TOY_TRACE']).with_name(f'flaked_{index}')
            if not mark.exists():
                mark.touch()
                raise OSError('Stale file handle')


class Samples(toy.Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.pipeline = [Decode()]

    def get_data_info(self, index):
        return {**super().get_data_info(index), 'img_path': f'images/{index:04d}.jpg'}

    def __getitem__(self, index):
        index = index['idx'] if isinstance(index, dict) else int(index)
        self.pipeline[0]({'index': index, **self.get_data_info(index)})
        sample = super().__getitem__(index)
        return {**sample, 'noise': torch.zeros(5)} if index in planned('misshapen') else sample


class Mosaics(Samples):
    def __getitem__(self, index):
        if self.training:
            super().__getitem__(random.randrange(len(self)))
        return super().__getitem__(index)


class DictIndices(Sampler):
    """As SparseDrive's sampler gives them."""

    def __init__(self, dataset, seed=None):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def __iter__(self):
        return ({'idx': index, 'aug_config': {'flip': index % 2 == 0}}
                for index in range(self.size))


def drive(runner, train):
    from . import main

    _runners[:] = [runner]
    faulthandler.disable()  # pytest's; a real job has none
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    owner, name = ((main.stack.ToyMetric, 'compute_metrics') if STACK == 'engine'
                   else (main.stack.Validation, 'evaluate'))
    score = getattr(owner, name)

    def failing(self, *args, **kwargs):
        if (runner.iter if STACK == 'engine' else self.trained()) in planned('metric'):
            raise ZeroDivisionError('no box was predicted')
        return score(self, *args, **kwargs)

    setattr(owner, name, failing)
    train()


def troubled(folder, faults=None, recovery=None, others=(), save_every=5, **options):
    hooks = [dict(type='AutoResumeHook', save_every=save_every),
             dict(type='RecoveryHook', **recovery or {}), *others]
    return Job(folder, **{'net': 'harness.troubles.Net', 'dataset': 'harness.troubles.Samples',
                          'hooks': hooks, 'drive': drive, 'env': plan(**faults or {}), **options})


def incidents(job):
    return [(each.kind, each.iterations, each.action) for each in ledger.read(job.work_dir)]


def relaunch(job, most=16, **changes):
    """Launch until the run has finished or has given up, and return the logs."""
    logs = []
    for _ in range(most):
        logs.append(job.launch(expect=None, **changes).log)
        if job.status['state'] == 'finished' or job.status.get('relaunch') is False:
            return logs
    raise AssertionError(f'the run does not end:\n{logs[-1][-3000:]}')


def finish(job, most=16):
    logs = relaunch(job, most)
    assert job.status['state'] == 'finished', logs[-1][-3000:]
    return logs


def in_force(job):
    return [(each.kind, each.iterations) for each in ledger.read(job.work_dir) if each.in_force]


def assert_reproduced(job, seconds=300, name='copy', **changes):
    """By one launch in a new work dir, with a copy of the ledger."""
    copy = Job(job.folder / name, **{**vars(job.options), **changes})
    copy.work_dir.mkdir()
    recorded = (job.work_dir / ledger.NAME).read_bytes()
    (copy.work_dir / ledger.NAME).write_bytes(recorded)
    copy.start().wait(seconds=seconds)
    for rank in range(job.options.ranks):
        assert copy.events('result', rank)[-1]['weights'] == job.events('result', rank)[-1][
            'weights']
    assert (copy.work_dir / ledger.NAME).read_bytes() == recorded
    return copy


class Assigner:
    """No module, as in mmdet."""

    def assign(self, sizes):
        cost = sizes.log()
        return _match(cost.cpu().numpy())


def _match(cost_matrix):
    if (cost_matrix != cost_matrix).any():
        raise ValueError('matrix contains invalid numeric entries')


class Matching(toy.Net):
    def forward(self, x, y):
        Assigner().assign(x[:, :2] + 50)
        return super().forward(x, y)


class NegativeBox(Samples):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if sample['index'] == 7:
            sample['x'][0] = -51
        return sample
