"""Epochs after the first, from storage that takes 5 ms to read a file.

96 point clouds of KITTI's size (1.9 MB) are read through the stack's file back end, as
LoadPointsFromFile reads them, by 2 workers in batches of 4, for a step that takes next to no time.
One pipeline does to the points what PointPillars' does: it rotates, crops and shuffles them. The
other only rotates them, so that reading is as large a part as it can be.

The delay is a sleep in that back end's disk reader, which also counts its reads; `stat`, which the
cache calls for each file, runs at the local disk's speed. The dataset held in memory has the same
bytes in a list, and never copies them.

The contenders take turns of one epoch. Then 2 ranks of 2 workers report which blocks of shared
memory they have open.
"""
import contextlib
import multiprocessing
import os
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from . import _training
from ._report import goal, ratio, summary, table
from ._training import Forked, Mlp, build, take_turns

FILES, POINTS, BATCH, EPOCHS = 96, 120_000, 4, 9


def _get(path):
    if _training.ENGINE:
        return _training.stack.fileio.get(path)
    return _training.stack.FileClient().get(path)


def _slow_down_storage(reads):
    reader = (_training.stack.fileio.LocalBackend if _training.ENGINE
              else _training.stack.fileio.file_client.HardDiskBackend)
    fast = reader.get

    def get(self, filepath):
        time.sleep(0.005)
        with reads.get_lock():
            reads.value += 1
        return fast(self, filepath)

    reader.get = get


class Clouds:
    def __init__(self, root, in_memory, whole_pipeline):
        self.whole_pipeline = whole_pipeline
        self.paths = sorted(map(str, (root / 'training').iterdir()))
        self.held = [Path(path).read_bytes() for path in self.paths] if in_memory else None

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        content = self.held[index] if self.held else _get(self.paths[index])
        points = np.frombuffer(content, np.float32).reshape(-1, 4)[:, [0, 1, 2, 3]]
        angle = np.random.uniform(-0.8, 0.8)
        points[:, :2] = points[:, :2] @ np.float32([[np.cos(angle), np.sin(angle)],
                                                    [-np.sin(angle), np.cos(angle)]])
        if self.whole_pipeline:
            points = points[(np.abs(points[:, :3]) < 0.95).all(1)]
            points = points[np.random.permutation(len(points))]
        return torch.from_numpy(points[np.random.randint(len(points), size=1024)].reshape(-1, 16))


def _job(work_dir, root, kind, epochs, whole_pipeline=False):
    hooks = [dict(type='DataCacheOperator', data_root=str(root), split='training')]
    loader = DataLoader(Clouds(root, kind == 'held in memory', whole_pipeline), BATCH,
                        shuffle=True, num_workers=2, persistent_workers=True)
    return build(work_dir, Mlp(16), loader, hooks * (kind == 'DataCacheOperator'), epochs=epochs)


def _profile(root):
    """What a read from the cache costs, and how much of that is making the bytes."""
    path = root / 'training/0.bin'

    def work(pipe, work_dir):
        class Measure(_training.Hook):
            def before_train_iter(self, runner, **_):
                content = memoryview(_get(path))
                pipe.send([timeit.repeat(action, number=1, repeat=200)
                           for action in (lambda: _get(path), content.tobytes)])
                raise SystemExit

        runner, train = _job(work_dir, root, 'DataCacheOperator', epochs=1)
        runner.register_hook(Measure())
        train()

    with Forked(work) as job:
        read, copy = job.receive()
    print(f'One read from the cache takes {summary(read)}. Copying as many bytes takes '
          f'{summary(copy)}.')


def _blocks_open(pid):
    blocks = {}
    for link in Path(f'/proc/{pid}/fd').iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith('/dev/shm/mm_trainhooks-'):
                blocks[link.stat().st_ino] = link.stat().st_blocks * 512
    return blocks


def _copies(root):
    def rank(number):
        def work(pipe, work_dir):
            class Report(_training.Hook):
                def after_train_epoch(self, runner):
                    pipe.send([_blocks_open(worker.pid)
                               for worker in multiprocessing.active_children()])

            os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
            dist.init_process_group('gloo', f'file://{root}/rendezvous', rank=number, world_size=2)
            runner, train = _job(work_dir, root, 'DataCacheOperator', epochs=1)
            runner.register_hook(Report())
            train()
        return work

    with Forked(rank(0)) as first, Forked(rank(1)) as second:
        workers = first.receive() + second.receive()
    blocks = {inode: size for opened in workers for inode, size in opened.items()}
    print(f'{sum(map(bool, workers))} workers of 2 ranks use {len(blocks)} block of shared memory, '
          f'of {sum(blocks.values()) / 1e6:.1f} MB')
    return sum(blocks.values()) / (FILES * POINTS * 16)


def _compare(root, title, whole_pipeline):
    kinds = ('no cache', 'held in memory', 'DataCacheOperator')
    reads = {kind: multiprocessing.Value('q') for kind in kinds}

    def contender(kind):
        class FirstEpochOver(_training.Hook):
            def after_train_epoch(self, runner):
                if not runner.epoch:
                    reads[kind].value = 0

        def start(work_dir):
            _slow_down_storage(reads[kind])
            runner, train = _job(work_dir, root, kind, EPOCHS + 2, whole_pipeline)
            runner.register_hook(FirstEpochOver())
            return runner, train
        return start

    times = take_turns({kind: contender(kind) for kind in kinds}, FILES // BATCH, EPOCHS)
    table([title, 'Epoch', 'Files read from storage an epoch'],
          [(kind, summary(times[kind], scale=1e3 * FILES / BATCH),
            f'{reads[kind].value / EPOCHS:.3g}') for kind in kinds])
    goal('Files that ours read from storage', reads['DataCacheOperator'].value, at_most=0)
    goal(f'Ours over the dataset held in memory, {title.lower()}',
         ratio(times['DataCacheOperator'], times['held in memory']), at_most=1.1)
    print()


def main():
    import mm_trainhooks  # noqa: F401 - once, for all forks

    print(f'{_training.STACK}\n')
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / 'training').mkdir()
        for number in range(FILES):
            np.random.rand(POINTS, 4).astype(np.float32).tofile(root / f'training/{number}.bin')
        _compare(root, 'Rotated, cropped and shuffled', whole_pipeline=True)
        _compare(root, 'Only rotated', whole_pipeline=False)
        _profile(root)
        goal('Copies of the data', _copies(root), at_most=1.01)


if __name__ == '__main__':
    main()
