"""Libraries with a global generator of their own. Each is in one of the environments at least."""
import random

import numpy as np
import pytest
import torch

from mm_trainhooks.base import attributes
from mm_trainhooks.data.seeding import reseed_for_sample


def opencv(cv2):
    return lambda: cv2.randu(np.zeros(4), 0, 1).tolist()


def imgaug(library):
    noise = library.augmenters.AdditiveGaussianNoise(scale=20)
    return lambda: noise(image=np.full((4, 4), 128, 'uint8')).tolist()


def numba(library):
    return library.njit(lambda: (np.random.random(), random.random()))


@pytest.mark.parametrize('name, build', [('cv2', opencv), ('imgaug.augmenters', imgaug),
                                         ('numba', numba)])
def test_draws_follow_from_the_samples_place(name, build, monkeypatch):
    pytest.importorskip(name)
    library = __import__(name)
    if name == 'numba':
        monkeypatch.setattr(library.config, 'DISABLE_JIT', False)
    draw, draws = build(library), []
    for key in ('1/0', '1/1', '1/0'):
        reseed_for_sample(key)
        draws.append(draw())
    assert draws[0] == draws[2] != draws[1]


def test_a_projects_class_may_have_the_name_of_one_of_torchs():
    assert attributes.is_machinery(torch.cuda.Stream)
    assert not attributes.is_machinery(type('Stream', (), {'__module__': 'project'}))
