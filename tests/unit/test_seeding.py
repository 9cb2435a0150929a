import pickle
import random
from types import SimpleNamespace as Thing

import numpy as np
import torch

from mm_trainhooks.base.patching import Patches
from mm_trainhooks.data.datasets import forget_object_cursors
from mm_trainhooks.data.seeding import SeededBatch, Seeds, generators_kept, reseed


def first_draws(key):
    reseed(key)
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_generators_are_uncorrelated_with_each_other_and_with_the_next_position():
    with generators_kept():
        draws = np.array([first_draws(Seeds(0).stage('step', n)) for n in range(4001)])
    both = np.hstack([draws[:-1], draws[1:]])
    assert np.abs(np.corrcoef(both.T)[np.triu_indices(6, 1)]).max() < 0.06
    assert np.abs(draws.mean(0) - 0.5).max() < 0.02


def test_sending_a_batch_to_a_worker_leaves_the_trainers_generators_alone():
    state = random.getstate()
    batch = pickle.loads(pickle.dumps(SeededBatch([3, 1], 'key')))
    assert random.getstate() == state
    with generators_kept():
        assert [(index, random.random()) for index in batch] == [
            (3, first_draws('key/0')[0]), (1, first_draws('key/1')[0])]


def test_object_draws_are_distinct_cover_the_database_and_remember_nothing():
    cursor = Thing(_sampled_list=list(range(40)))
    database = Thing(sampler_dict={'Car': cursor})
    dataset = Thing(dataset=Thing(pipeline=Thing(transforms=[Thing(db_sampler=database)])))
    patches = Patches()
    forget_object_cursors(dataset, patches)

    def draw(key):
        reseed(key)
        return database.sampler_dict['Car'].sample(np.int64(6))

    with generators_kept():
        draws = [draw(str(n)) for n in range(60)]
        assert draw('7') == draws[7]
    assert {len(set(objects)) for objects in draws} == {6}
    assert set(sum(draws, [])) == set(range(40))
    patches.undo()
    assert database.sampler_dict['Car'] is cursor
