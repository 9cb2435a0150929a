"""The four kinds of random generator that an object may own, behind one interface."""
from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_BIT_GENERATORS = ('MT19937', 'PCG64', 'PCG64DXSM', 'Philox', 'SFC64')


def is_private(generator: Any) -> bool:
    """Whether the generator has a state, and is not one of the global ones."""
    shared = (random.random.__self__, np.random.rand.__self__,  # type: ignore[attr-defined]
              torch.default_generator)
    return not (isinstance(generator, random.SystemRandom)
                or any(generator is each for each in shared))


def state_of(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, random.Random):
        return 'python', None if isinstance(generator, random.SystemRandom) else (
            generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return 'RandomState', generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return 'Generator', generator.bit_generator.state
    return generator.device.type, generator.get_state()


def with_state(kind: str, state: Any, generator: Any = None) -> Any:
    """`generator`, or a new one, in a state that `state_of` gave."""
    if kind == 'python':
        generator = generator or random.Random()
        generator.setstate(state)
    elif kind in ('RandomState', 'Generator'):
        name = _BIT_GENERATORS[_BIT_GENERATORS.index(state['bit_generator'])]
        generator = generator or getattr(np.random, kind)(getattr(np.random, name)())
        if kind == 'RandomState':
            generator.set_state(state)
        else:
            generator.bit_generator.state = state
    else:
        generator = generator or torch.Generator(kind)
        generator.set_state(state)
    return generator


def seed(generator: Any, number: int) -> None:
    """Seeds it in place, since others may hold it too. `number` has 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(number % 2**32)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.manual_seed(number)
