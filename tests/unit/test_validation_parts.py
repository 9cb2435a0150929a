import collections
import contextlib
import functools
import math
import multiprocessing
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from mm_trainhooks.data.seeding import generator_states
from mm_trainhooks.run.metrics import Metric
from mm_trainhooks.validation import code, objects, pending_files, process, records
from mm_trainhooks.validation.computation import Computation

STORED = Path(__file__).parent / 'validations_format_1'


class Owner:
    def __init__(self, **fields):
        vars(self).update(fields)


def computed(*functions, owner=None, store=None):
    computation = Computation(
        [(Metric(f'metric{number}', owner or Owner(), function), [1, 2, 3])
         for number, function in enumerate(functions)],
        generator_states(), store, contextlib.nullcontext, lambda message: None)
    while not computation.done:
        computation.poll(0.05)
    return computation


def test_a_metric_may_start_a_pool_and_draws_the_trainers_numbers():
    def score(predictions):
        with multiprocessing.get_context('fork').Pool(2) as pool:
            return {'sum': sum(pool.map(abs, predictions)), 'drawn': random.random(),
                    'tensor': torch.ones(2)}

    scores = computed(score).scores[0]
    assert (scores['sum'], scores['drawn'], scores['tensor'].tolist()) == (
        6, random.random(), [1, 1])


def test_one_metrics_failure_leaves_the_others_their_scores():
    def no_memory(predictions):
        raise MemoryError

    computation = computed(lambda _: {'a': 1}, no_memory, lambda _: os.abort(), lambda _: {'d': 4},
                           lambda _: {'e': lambda: 5}, store=lambda: 1 / 0)
    assert computation.scores == {0: {'a': 1}, 3: {'d': 4}}
    assert [metric.name for metric, _ in computation.killed] == ['metric1']
    assert [each[0] for each in computation.left] == [2, 4] and 'SIGABRT' in computation.left[0][3]
    assert computation.store_error.startswith('ZeroDivisionError')


def test_a_metric_that_waits_for_a_thread_of_the_trainer_is_left_to_the_trainer(monkeypatch):
    monkeypatch.setattr(process, 'IDLE_SECONDS', 0.05)
    assert 'stood still' in computed(lambda _: threading.Event().wait()).left[0][3]


@pytest.mark.parametrize('cache, loaded', [(3, True), (5000, False)])
def test_counts_come_back_from_the_fork_and_a_flag_only_with_its_cache(cache, loaded):
    owner = Owner(calls=0, history=[], loaded=False, cache=None)

    def score(predictions):
        owner.calls += 1
        owner.history.append(0.5)
        owner.loaded, owner.cache = True, list(range(cache))
        return {}

    computed(score, owner=owner)
    assert vars(owner) == dict(calls=1, history=[0.5], loaded=loaded,
                               cache=[0, 1, 2] if loaded else None)


def test_what_a_fork_cannot_use_is_named(tmp_path):
    with ThreadPoolExecutor(1) as pool, open(tmp_path / 'scores', 'w') as file:
        assert objects.tied_to_the_trainer(Owner(helper=Owner(pool=pool))) == (
            'a ThreadPoolExecutor in `helper`')
        assert '`out`' in objects.tied_to_the_trainer(Owner(out=file))
    assert objects.tied_to_the_trainer(Owner(table=np.ones(3), lock=threading.Lock())) is None


def test_a_backup_puts_everything_back_in_place():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model.bank = Owner(queue=collections.deque([1], 3), counts=np.zeros(2), cached=None)
    weight = model[0].weight
    before = {key: each.clone() for key, each in model.state_dict().items()}
    backup = objects.Backup([model])
    model(torch.randn(4, 2))
    model.eval().double().requires_grad_(False)
    model[0], model.bank.cached, model.test_flag = torch.nn.Identity(), 1, True
    model.bank.queue.append(2)
    model.bank.counts += 1
    backup.restore()
    assert model[0].weight is weight and weight.requires_grad and model[1].training
    assert all(torch.equal(each, before[key]) and each.dtype == before[key].dtype
               for key, each in model.state_dict().items())
    assert not hasattr(model, 'test_flag') and model.bank.cached is None
    assert list(model.bank.queue) == [1] and not model.bank.counts.any()


def send_to_tracker(scores):
    import wandb
    wandb.log(scores)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper


class Methods:
    def ignores(self, runner, metrics=None):
        return runner

    @passing_on
    def ignores_too(self, runner, **kwargs):
        return runner

    def reads(self, runner, metrics):
        return self, metrics

    def reads_inside(self, runner, scores):
        return [scores[key] for key in 'ab']

    def hands_on(*args):
        return args

    def reports(self):
        self._report()

    def _report(self):
        send_to_tracker({})


def test_code_is_read_through_decorators_and_helpers():
    owner = Methods()
    assert [code.uses_arguments_after(getattr(owner, name), 2) for name in (
        'ignores', 'ignores_too', 'reads', 'reads_inside', 'hands_on')] == [0, 0, 1, 1, 1]
    assert code.reports_by_itself(owner, 'reports') == 'wandb'
    assert code.reports_by_itself(owner, 'reads') is None


def test_files_of_format_1_open():
    first, second = records.read(STORED)
    assert (str(first), first.state, first.scores['mAP'], first.seconds_saved) == (
        'epoch 1', 'scored', 0.25, 472.5)
    assert math.isnan(first.scores['mAVE']) and (second.iteration, second.state) == (24, 'pending')
    predictions, generators = pending_files.read_predictions(STORED)
    (name, [sample]), = predictions
    assert (name, sample['boxes'].tolist(), sample['labels'].dtype, sample['mask']) == (
        'Metric', [[1, 2]], np.int64, b'rle') and generators == {}


@pytest.mark.parametrize('text', ['', '[]', '{"format": 2}', '{"format": 1, "validations": [3]}'])
def test_a_damaged_record_counts_as_empty(tmp_path, text):
    (tmp_path / records.NAME).write_text(text)
    assert records.read(tmp_path) == []


SEEN, BEST, CALLS = [], {'score': 0}, 0


class UsesGlobals:
    def reads(self, score):
        scores = {name: BEST[name] + len(SEEN) + CALLS for name in BEST}
        scores.update(score=score)

    def appends(self, score):
        SEEN.append(score)

    def stores(self, score):
        BEST['score'] = score

    def adds(self, score):
        BEST['score'] += score

    def counts(self, score):
        global CALLS
        CALLS += 1


@pytest.mark.parametrize('method, name', [('reads', None), ('appends', 'SEEN'), ('stores', 'BEST'),
                                          ('adds', 'BEST'), ('counts', 'CALLS')])
def test_a_metric_that_keeps_state_in_a_global_is_noticed(method, name):
    assert code.changed_global(UsesGlobals(), method) == name
