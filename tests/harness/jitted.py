"""A dataset whose numba functions are those of the project in TOY_PROJECT. Needs numba."""
import importlib
import os
import sys

import numba

from . import toy

numba.config.reload_config()  # the test process may have imported it under other settings


class Samples(toy.Samples):
    def __getitem__(self, index):
        if os.environ['TOY_PROJECT'] not in sys.path:
            sys.path.append(os.environ['TOY_PROJECT'])
        augment = importlib.import_module('augment').augment  # late, which must not matter
        sample = super().__getitem__(index)
        shift = augment(1.0)
        toy.record('jit', compiled=sum(augment.stats.cache_misses.values()), shift=shift)
        return {**sample, 'x': sample['x'] + shift}
