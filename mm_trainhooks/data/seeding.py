"""Randomness as a function of position. The derivation is part of the checkpoint format."""
from __future__ import annotations

import contextlib
import hashlib
import random
import struct
import sys
from dataclasses import dataclass
from typing import Any, Iterable, Iterator

import numpy as np
import torch

from ..base import devices, generators
from . import owned_generators

_WORDS = struct.Struct('<QI4xQQ')


def derive(key: str) -> tuple[int, int, int, int]:
    """Seeds for Python, numpy, torch and the model's device.

    They must differ: given one seed, numpy and torch draw nearly the same numbers. They are
    hashed, not offset, because both keep only 32 bits.
    """
    return _WORDS.unpack(hashlib.blake2b(key.encode(), digest_size=32).digest())


def reseed(key: str, device: torch.device | None = None) -> None:
    python_seed, numpy_seed, torch_seed, device_seed = derive(key)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    # torch.manual_seed would also visit every device, at 25 times the cost.
    torch.default_generator.manual_seed(torch_seed)
    devices.seed(device, device_seed)


def reseed_for_sample(key: str) -> None:
    """Also seeds the generators that transforms own, and OpenCV's and numba's."""
    reseed(key)
    for path, generator in owned_generators.current():
        generators.seed(generator, derive(f'{key}/{path}')[0])
    if 'cv2' in sys.modules:
        sys.modules['cv2'].setRNGSeed(derive(key)[3] >> 33)
    # Compiled code has `random` and `np.random` of its own. The public way to seed them is to
    # compile a function, which takes each worker a second.
    numba = sys.modules.get('numba._helperlib')
    if numba:
        python_seed, numpy_seed, *_ = derive(f'{key}/numba')
        numba.rnd_seed(numba.rnd_get_py_state_ptr(), python_seed >> 32)
        numba.rnd_seed(numba.rnd_get_np_state_ptr(), numpy_seed)


def generator_states(gpu: torch.device | None = None) -> dict[str, Any]:
    return {'python': random.getstate(), 'numpy': np.random.get_state(),
            'torch': torch.get_rng_state(),
            'cuda': devices.generator_state(gpu)}  # the stored key, whatever the device


def restore_generators(states: dict[str, Any], gpu: torch.device | None = None) -> None:
    random.setstate(states['python'])
    np.random.set_state(states['numpy'])
    torch.set_rng_state(states['torch'])
    devices.set_generator_state(gpu, states['cuda'])


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the CPU generators as they were found."""
    states = generator_states()
    try:
        yield
    finally:
        restore_generators(states)


@dataclass(frozen=True)
class Seeds:
    """Builds the keys that `reseed` takes: `seed/purpose/rank/position...`."""

    seed: int
    rank: int = 0
    steps_differ_by_rank: bool = False

    def _key(self, purpose: str, rank: int, position: Iterable[int]) -> str:
        return '/'.join(map(str, (self.seed, purpose, rank, *position)))

    def sampler(self, pass_number: int, batch: int) -> str:
        # No rank: a distributed sampler needs the same draw everywhere.
        return self._key('sampler', 0, (pass_number, batch))

    def batch(self, purpose: str, *position: int) -> str:
        return self._key(purpose, self.rank, position)

    def stage(self, purpose: str, *position: int) -> str:
        return self._key(purpose, self.rank if self.steps_differ_by_rank else 0, position)


class SeededBatch(list):
    """Indices that reseed the loading process before each one is used.

    torch's fetcher iterates over this inside the worker, so the dataset needs no wrapper.
    """

    def __init__(self, indices: Iterable[Any], key: str, bulk: bool = False) -> None:
        super().__init__(indices)
        self.key = key
        self.bulk = bulk

    def __iter__(self) -> Iterator[Any]:
        for slot, index in enumerate(list.__iter__(self)):
            reseed_for_sample(f'{self.key}/{slot}')
            yield index

    def __reduce__(self) -> tuple[Any, ...]:
        # Default pickling iterates, which would reseed the trainer from the queue's thread.
        return _arrive, (self.copy(), self.key, self.bulk)

    def ready(self) -> SeededBatch:
        """A dataset's `__getitems__` may read the indices without iterating: seed for it."""
        if self.bulk:
            reseed_for_sample(self.key)
        return self


def _arrive(indices: list[Any], key: str, bulk: bool) -> SeededBatch:
    return SeededBatch(indices, key, bulk).ready()
