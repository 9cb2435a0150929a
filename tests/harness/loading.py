"""Datasets that read files, fail or stall, for the cache and the prefetcher."""
import hashlib
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch

from . import toy
from .options import STACK

_watching = set()


def write_files(root, count=48, size=4096):
    """Each image in `images` has a file of points in `points`."""
    import cv2

    fixed = np.random.RandomState(0)
    for kind in ('images', 'points'):
        (root / kind).mkdir(parents=True)
    for index in range(count):
        fixed.rand(size // 4).astype('float32').tofile(root / 'points' / f'{index}.bin')
        image = fixed.randint(256, size=(4, 4, 3)).astype('uint8')
        (root / 'images' / f'{index}.png').write_bytes(cv2.imencode('.png', image)[1].tobytes())
    return root


def stock_get(path):
    if STACK == 'engine':
        from mmengine import fileio
        return fileio.get(path)
    from mmcv import FileClient
    return FileClient().get(path)


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def cache_blocks():
    """Inode and bytes of memory of each cache that this process has open."""
    blocks = {}
    for link in Path('/proc/self/fd').iterdir():
        try:
            if 'mm_trainhooks-' in os.readlink(link):
                blocks[link.stat().st_ino] = link.stat().st_blocks * 512
        except OSError:
            continue
    return sorted(blocks.items())


def _watch_opens():
    """Python itself reports each file that a sample opens, whoever opens it."""
    def audit(event, arguments):
        if (event == 'open' and str(arguments[0]).endswith(('.bin', '.png'))
                and arguments[1] == 'r' and threading.current_thread().name == 'MainThread'):
            toy.record('open', name=os.path.basename(arguments[0]))

    if not _watching:
        _watching.add(audit)
        sys.addaudithook(audit)


class Files(toy.Samples):
    """Reads from TOY_FILES through the stack's back end."""

    def read(self, root, index):
        return stock_get(f'{root}/points/{index}.bin')

    def __getitem__(self, index):
        _watch_opens()
        content = self.read(os.environ['TOY_FILES'], index)
        toy.record('read', index=int(index), digest=digest(content), pid=os.getpid(),
                   blocks=cache_blocks())
        return super().__getitem__(index)


class Images(Files):
    """Through the stock transform, which on MMCV 1.x keeps its reader from its first use."""

    def __init__(self, size, training=True):
        super().__init__(size, training)
        if STACK == 'engine':
            from mmcv.transforms import LoadImageFromFile
        else:
            from mmdet.datasets.pipelines import LoadImageFromFile
        self.pipeline = [self.transform(LoadImageFromFile)]
        self.read(os.environ['TOY_FILES'], 0)

    def transform(self, kind):
        return kind()

    def read(self, root, index):
        path = f'{root}/images/{index}.png'
        results = {'img_path': path, 'img_prefix': None, 'img_info': {'filename': path}}
        return self.pipeline[0](results)['img'].tobytes()


class ImagesByClient(Images):
    def transform(self, kind):
        return kind(file_client_args={'backend': 'disk'})


class ImagesByName(Images):
    def transform(self, kind):
        return kind(backend_args={'backend': 'local'})


class Broken(toy.Samples):
    def __getitem__(self, index):
        if self.training and index == 7:
            raise KeyError('sample seven is damaged')
        return super().__getitem__(index)


class Stalling(toy.Samples):
    """Its worker never finishes a third batch."""

    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        if self.loaded > 8:
            toy.record('stalled')
            time.sleep(600)
        return super().__getitem__(index)


def _arrive(index):
    toy.record('arrival', index=index, thread=threading.current_thread().name)
    return torch.tensor(index)


class _Traveller:
    def __init__(self, index):
        self.index = index

    def __reduce__(self):
        return _arrive, (self.index,)


def announcing(collate):
    """Makes each batch leave an `arrival` when the trainer receives it from its worker."""
    def with_traveller(samples):
        return {**collate(samples), 'traveller': _Traveller(samples[0]['index'])}

    return with_traveller


class TellingItsThread(toy.DrawingLazily):
    def __iter__(self):
        for index in super().__iter__():
            toy.record('draw', thread=threading.current_thread().name)
            yield index


def training_loader(runner):
    return runner.train_dataloader if STACK == 'engine' else runner.toy_arguments[0][0]
