"""Datasets with tables of annotations, held as real ones hold them."""
import copy
import os
import pickle
import random
import threading

import numpy as np

from mm_trainhooks.base.ranks import rank_and_size

from . import toy
from .loading import cache_blocks
from .stateful import Hook, hook, loader_of

RECORDS = 300


def records(count=RECORDS, offset=0):
    return [{'token': f'é{row}', 'can_bus': np.full(3, (row + offset) / count, 'float32')}
            for row in range(count)]


class Devkit:
    def __init__(self):
        self.sample = records()
        self.index = {'sample': {each['token']: row for row, each in enumerate(self.sample)}}
        self.owner = self


class Samples(toy.Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.data_infos = self.also_infos = records(offset=self.offset())
        self.devkit, self.second_devkit = Devkit(), Devkit()
        self.data_bytes = np.frombuffer(pickle.dumps(0.5).ljust(1 << 20), np.uint8).copy()

    def offset(self):
        return 1

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        row = self.second_devkit.index['sample'][f'é{index}']
        sample['x'] += float(self.data_infos[index]['can_bus'][0] + pickle.loads(
            memoryview(self.data_bytes[:64])) * self.devkit.sample[row]['can_bus'][1])
        toy.record('tables', pid=os.getpid(), blocks=cache_blocks(),
                   one=self.data_infos is self.also_infos,
                   kinds=[type(each).__name__ for each in (
                       self.data_infos, self.devkit.index['sample'], self.data_bytes)])
        return sample


class Sharded(Samples):
    def offset(self):
        return 1 + rank_and_size()[0]


class WithLocks(Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.devkit.sample[-1]['lock'] = threading.Lock()


class EditsCanBus(Samples):
    """As BEVFormer's does, whose samples depend on what their worker loaded before."""

    def __getitem__(self, index):
        previous = self.data_infos[index // 2]['can_bus']
        previous -= 0.5
        sample = super().__getitem__(index)
        sample['x'] += float(previous[0])
        return sample


class Map(Samples):
    """Each sample looks up every node of a map, as online map datasets do."""

    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.nodes = [dict(x=row / 4000) for row in range(2000)]

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        sample['x'] += max(node['x'] for node in self.nodes)
        toy.record('map', kind=type(self.nodes).__name__)
        return sample


class ManyClasses(Samples):
    """Has its classes where each stack's datasets have them."""

    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.CLASSES = [f'class {row}' for row in range(RECORDS)]
        self.PALETTE = [[row, 0, 0] for row in range(RECORDS)]
        self._metainfo = dict(classes=self.CLASSES[:], palette=self.PALETTE[:])

    @property
    def metainfo(self):
        return copy.deepcopy(self._metainfo)


class Ordered(Samples):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.order = [row % size for row in range(RECORDS)]

    def __getitem__(self, index):
        return super().__getitem__(self.order[index])


class Shuffler(toy.Remembering):
    """Shuffles the dataset's own list."""

    def __init__(self, dataset, seed=None):
        super().__init__(dataset)
        self.order = dataset.order

    def __iter__(self):
        random.Random(0).shuffle(self.order)
        return iter(range(self.size))


@hook
class NewDataset(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            vars(loader_of(runner))['dataset'] = Samples(len(loader_of(runner).dataset))


@hook
class Relabel(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            for info in loader_of(runner).dataset.data_infos:
                info['can_bus'] *= -1


@hook
class Curriculum(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            loader_of(runner).dataset.order.reverse()
