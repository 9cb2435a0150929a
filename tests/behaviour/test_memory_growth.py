import math
import random
import re
import threading
import types

import numpy as np
import pytest
import torch

from harness import Job, toy
from mm_trainhooks import cli
from mm_trainhooks.base.ranks import rank_and_size
from mm_trainhooks.timing import growth, memory_watch
from mm_trainhooks.timing.report.history import History
from mm_trainhooks.timing.report.verdict import findings

MIB = 1 << 20
_kept = []


def leak():
    _kept.append(np.ones(2 * MIB, np.uint8))


class LeakingSamples(toy.Samples):
    def __getitem__(self, index):
        leak()
        return super().__getitem__(index)


class LeakingNet(toy.Net):
    def forward(self, x, y):
        if rank_and_size()[0] == rank_and_size()[1] - 1:
            leak()
            leak()
        return super().forward(x, y)


class AwaitedThread(threading.Thread):
    def start(self):
        super().start()
        self.join()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Memory is read at every step, and a leak counts from 32 MiB."""
    monkeypatch.setattr(memory_watch, '_MOST_SECONDS', 0)
    monkeypatch.setattr(memory_watch, '_MOST_OF_A_CPU', math.inf)
    monkeypatch.setattr(memory_watch, 'threading', types.SimpleNamespace(Thread=AwaitedThread))
    monkeypatch.setattr(growth, 'LEAST_GROWTH', 32 * MIB)
    for kind in (LeakingSamples, LeakingNet):
        monkeypatch.setattr(toy, kind.__name__, kind, raising=False)

    def run(**options):
        job = Job(tmp_path, hooks=[dict(type='IterationTimer')], loop='iter', validate=False,
                  stock_checkpoints=None, batch_size=2, **options)
        return job, job.launch()

    return run


@pytest.mark.parametrize('ranks', [1, 2])
def test_a_leak_in_the_trainer_is_found_and_plotted(run, ranks):
    job, launch = run(net='harness.toy.LeakingNet', ranks=ranks, workers=1)
    rank = ' on rank 1' if ranks > 1 else ''
    assert re.search(rf'the trainer \(process {launch.pids[-1]}\){rank} keeps growing, by .* a '
                     r'minute. At that rate it reaches the limit in \d', launch.log)
    assert "loader's workers" not in launch.log
    assert [each.culprit for each in findings(History(job.work_dir))].count('memory') == 1
    assert cli.main(['report', str(job.work_dir)]) == 0
    assert 'aria-label="Memory"' in (job.work_dir / 'report.html').read_text('utf-8')


def test_a_leak_in_a_worker_is_found(run):
    job, launch = run(dataset='harness.toy.LeakingSamples', workers=1, samples=96)
    assert "the loader's workers (process" in launch.log and 'ShareAnnotationsHook' in launch.log
    assert 'the trainer (process' not in launch.log
    sizes = [point['sums']['memory_workers'][0] for point in History(job.work_dir).points[3:]]
    assert sizes[-1] - sizes[0] > 80 * MIB


def test_a_leak_on_the_device_is_found(run, gpu):
    def keep(runner):
        _kept.append(torch.empty(MIB, device=gpu))

    def count_what_is_kept():
        if gpu != 'cuda':  # the simulated device has no allocator to ask
            torch.cuda.memory_allocated = lambda device=None: 4 * MIB * len(_kept)

    job, launch = run(device=gpu, before=count_what_is_kept, at=dict.fromkeys(range(36), keep))
    assert f'The memory of {gpu}:0 keeps growing' in launch.log
    assert History(job.work_dir).points[-1]['sums']['memory_device'][0] > 100 * MIB


def test_a_flat_run_raises_no_alarm(run):
    job, launch = run(workers=1, epochs=5)
    assert 'keeps growing' not in launch.log and not History(job.work_dir).memory_growth


@pytest.mark.parametrize('size, leaks', [
    (lambda n: 2 * n, True), (lambda n: 0.3 * n, True), (lambda n: max(n - 900, 0) * 9, True),
    (lambda n: 0, False), (lambda n: 4000 * (n > 500), False), (lambda n: 90 * (n % 7), False),
    (lambda n: 3000 * (1 - 0.7 ** n), False), (lambda n: 900 * (n % 100 > 90), False)],
    ids=['steady', 'slow', 'late', 'flat', 'one step', 'sawtooth', 'levels off', 'validations'])
def test_what_counts_as_steady_growth(size, leaks):
    readings, noise, trends = growth.Readings(), random.Random(0), []
    for number in range(1000):
        readings.add(number, int((size(number) + noise.uniform(0, 60)) * MIB))
        trends.append(readings.trend())
    assert any(trends) == leaks
    if leaks:
        assert trends[-1].rate == pytest.approx((size(999) - size(998)) * MIB, rel=0.3)
