"""What sharing annotations saves and costs, in the environment with mmdet3d 1.0 and MMCV 1.x.

It calls what ShareAnnotationsHook calls, without a runner.

1. A forked worker reads 150,000 records like those of an object database, and its private memory
   is read before and after.
2. Two ranks each build the real nuScenes devkit on synthetic tables, and read an epoch with two
   forked workers. The figure is the proportional anonymous memory of all six processes, plus the
   shared copy, less the same with tables of 4 samples.
3. The real PointPillars pipeline, with numba on, loads the same samples under the same seeds with
   and without sharing, in turns, by CPU time. `ObjectSample` draws up to 15 objects of each class,
   as for KITTI. Clouds have KITTI's 19,000 points, or the tests' 700, where records weigh most.
"""
import copy
import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from . import _nuscenes, _stacks
from ._report import goal, ratio, summary, table

RECORDS, SCALES = 150_000, (200, 20)
_FORK = multiprocessing.get_context('fork')


def _in_children(work, count=1):
    results = _FORK.SimpleQueue()
    children = [_FORK.Process(target=lambda rank=rank: results.put(work(rank)))
                for rank in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
        assert not child.exitcode
    return [results.get() for _ in children]


def _share(dataset):
    from mm_trainhooks.base.ranks import Ranks
    from mm_trainhooks.data.annotations import sharing

    return sharing.share([dataset], Ranks()).node_bytes


def _worker_growth(shared):
    import numpy as np

    from mm_trainhooks.base import memory

    dataset = SimpleNamespace(data_infos=pickle.loads(pickle.dumps([
        dict(name='car', path=f'gt_database/{row}_car.bin', image_idx=f'{row:032x}', gt_idx=row,
             box3d_lidar=np.random.rand(9), num_points_in_gt=np.int64(row),
             pose=dict(translation=[row / 3, row / 7, row / 9], rotation=np.eye(3)))
        for row in range(RECORDS)])))
    if shared:
        _share(dataset)

    def read(_):
        before = memory.private(os.getpid())
        for row in range(RECORDS):
            pickle.dumps(dataset.data_infos[row])  # touches all of it, as a pipeline's copy does
        return memory.private(os.getpid()) - before

    return _in_children(read)[0]


class _Scenes:
    def __init__(self, root):
        from nuscenes import NuScenes

        self.nusc = NuScenes('v1.0-trainval', str(root), verbose=False)

    def __len__(self):
        return len(self.nusc.sample)

    def __getitem__(self, index):
        get, sample = self.nusc.get, self.nusc.sample[index]
        frames = [get('sample_data', token) for token in sample['data'].values()]
        poses = [get('ego_pose', frame['ego_pose_token']) for frame in frames]
        boxes = [get('sample_annotation', token) for token in sample['anns']]
        return len(pickle.dumps([frames, poses, boxes]))


def _node_memory(root, shared):
    """Bytes in all, of the shared copy, and CPU seconds to pack."""
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    def rank(number):
        dist.init_process_group('gloo', f'file://{root}/meeting{shared}', rank=number, world_size=2)
        dataset = _Scenes(root)
        began = time.process_time()
        packed = _share(dataset) if shared else 0
        seconds = time.process_time() - began
        time.sleep(0.2)  # gloo's threads must be at rest for a fork
        loader = DataLoader(dataset, sampler=DistributedSampler(dataset), num_workers=2,
                            persistent_workers=True, collate_fn=sum)
        assert sum(loader)
        dist.barrier()
        held = sum(1024 * int(line.split()[1])
                   for process in (multiprocessing.current_process(),
                                   *multiprocessing.active_children())
                   for line in Path(f'/proc/{process.pid}/smaps_rollup').read_text().splitlines()
                   if line.startswith('Pss_Anon:'))
        dist.barrier()
        return held, packed, seconds

    (first, packed, seconds), (second, _, _) = _in_children(rank, 2)
    return first + second + packed, packed, seconds


def _node_rows():
    import nuscenes  # noqa: F401 - once, for all ranks

    gc.collect()
    gc.freeze()  # or each rank's collector would copy the pages of all that is imported
    measured = []
    for samples in (4, *(_nuscenes.SAMPLES // scale for scale in SCALES)):
        root = Path(f'nuscenes{samples}').absolute()
        _in_children(lambda _, root=root, samples=samples: _nuscenes.write(root, samples))
        measured.append((_node_memory(root, False), _node_memory(root, True)))
    (no_stock, no_ours), *measured = measured
    return [(stock[0] - no_stock[0], ours[0] - no_ours[0] + no_ours[1], *ours[1:])
            for stock, ours in measured]


def _sample_times(points):
    import numpy as np
    from mmcv import Config
    from mmdet3d.datasets import build_dataset

    from mm_trainhooks.base import contents
    from mm_trainhooks.data.seeding import reseed

    for path in Path('data/legacy/training/velodyne_reduced').iterdir():
        np.resize(np.fromfile(path, 'float32'), 4 * points).tofile(path)
    config = Config.fromfile(str(_stacks.PROJECT / 'pointpillars_mmcv1.py')).data.train
    config.dataset.pipeline[2].db_sampler.sample_groups = dict(Car=15, Pedestrian=15, Cyclist=15)
    stock = build_dataset(config)
    ours = copy.deepcopy(stock)
    assert _share(ours) > 100_000
    times = {stock: [], ours: []}
    for turn in range(400):
        digests = set()
        for dataset in (stock, ours)[::1 if turn % 2 else -1]:
            reseed(str(turn))
            began = time.process_time()
            sample = dataset[turn]
            times[dataset].append(time.process_time() - began)
            digests.add(contents.digest(sample))
        assert len(digests) == 1
    return times[stock], times[ours]


def _measure():
    import mm_trainhooks  # noqa: F401 - once, for all children

    stock, ours = (_in_children(lambda _, shared=shared: _worker_growth(shared))[0] / 1e6
                   for shared in (False, True))
    rows = [[f'A worker that has read {RECORDS:,} records', f'{stock:.0f} MB', f'{ours:.1f} MB']]
    goals = [('MB that a worker gains', ours, 10)]
    for scale, (stock, ours, packed, seconds) in zip(SCALES, _node_rows()):
        rows.append([f'A node, with 1/{scale} of nuScenes', f'{stock / 1e6:,.0f} MB',
                     f'{ours / 1e6:.1f} MB, of which {packed / 1e6:.1f} packed in {seconds:.1f} s'])
        goals.append((f'Packed copies on a node, at 1/{scale}', ours / packed, 1.2))
    for points in (700, 19_000):
        stock, ours = _sample_times(points)
        rows.append([f'Loading a sample of {points:,} points', summary(stock), summary(ours)])
        goals.append((f'A sample of {points:,} points, over stock', ratio(ours, stock), 1.03))
    table(['', 'Stock', 'Shared'], rows)
    for what, value, most in goals:
        goal(what, value, at_most=most)


def main():
    with tempfile.TemporaryDirectory(prefix='mm_trainhooks-benchmark-') as folder:
        _stacks.run('legacy', folder, _stacks.PROJECT / 'make_kitti.py', 'data/legacy', '--stack',
                    'legacy', '--frames', 400)
        output = _stacks.run('legacy', folder, '-m', 'benchmarks.annotations', 'here',
                             NUMBA_DISABLE_JIT='0')
    print(output[output.index('|  | Stock'):], end='')


if __name__ == '__main__':
    _measure() if sys.argv[1:] == ['here'] else main()
