"""The scalar history costs the same late in a run, and holds what a stock one holds."""
import copy
import json
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from mmengine.logging import HistoryBuffer

from harness import Job, toy
from mm_trainhooks.stacks.engine import history
from mm_trainhooks.stacks.engine.state import read_checkpoint

LONG = 200_000


@pytest.mark.parametrize('seed', range(8))
def test_same_values_and_dtypes_as_a_stock_buffer(seed):
    draw = random.Random(seed)
    kinds = [lambda: draw.random() < 0.5, lambda: draw.randrange(99), draw.random,
             lambda: np.float64(draw.random())]
    first = kinds[seed % 3]()
    stock, ours = (kind([first], [1], max_length=[700, 10**6][seed % 2])
                   for kind in (HistoryBuffer, history._RoomyBuffer))
    for number in range(2500):
        value = draw.choice(kinds[:1 + number // 550])()
        count = 1.5 if number == 1800 else draw.randrange(1, 4)
        for buffer in (stock, ours):
            buffer.update(value, count)
        if number % 50 == 0:
            for mine, theirs in zip(ours.data, stock.data):
                assert mine.dtype == theirs.dtype and mine.tolist() == theirs.tolist()
            for name in ('mean', 'min', 'max'):
                assert ours.statistics(name, 10) == stock.statistics(name, 10)
                assert ours.statistics(name) == stock.statistics(name)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin) is HistoryBuffer and twin.data[0].tolist() == stock.data[0].tolist()
    with pytest.raises(TypeError, match='log_val'):
        ours.update('1')


def test_an_int_too_large_for_its_array():
    buffer = history._RoomyBuffer([1], [1])
    buffer.update(2**70)
    buffer.update(2)
    assert buffer.data[0].tolist() == [1, 2**70, 2]


def long_past(runner, train):
    runner.message_hub.log_scalars['train/loss'] = HistoryBuffer(
        np.linspace(0, 1, LONG), np.ones(LONG, int))
    runner.message_hub.update_scalar('train/loss', 1.0)
    train()
    buffer = runner.message_hub.get_scalar('train/loss')
    toy.record('history', stock=type(buffer) is HistoryBuffer, length=len(buffer.data[0]))


def logged(job):
    path, = {each.resolve() for each in job.work_dir.glob('*/vis_data/scalars.json')}
    return [{key: value for key, value in json.loads(line).items() if 'time' not in key}
            for line in path.read_text().splitlines()]


def test_logged_values_are_those_of_a_stock_run(tmp_path):
    statistics = [dict(data_src='loss', log_name=f'loss_{window}', method_name='mean',
                       window_size=window) for window in (5000, 'epoch', 'global', None)]
    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', exact=False)], epochs=2,
              config={'log_processor.custom_cfg': statistics})
    job.launch(drive=long_past)
    stock = job.uninterrupted(hooks=[], drive=long_past)
    assert logged(job) == logged(stock) and 'loss_None' in logged(job)[0]
    assert job.events('history') == stock.events('history')


def test_a_step_copies_no_history(tmp_path):
    def peak(runner):
        toy.record('peak', bytes=tracemalloc.get_traced_memory()[1])

    at = {5: lambda runner: tracemalloc.start(), 9: peak}
    job = Job(tmp_path, epochs=1, validate=False, at=at)
    job.launch(drive=long_past)
    stock = job.uninterrupted(hooks=[], drive=long_past, at=at)
    assert job.events('peak')[0]['bytes'] < LONG < 8 * LONG < stock.events('peak')[0]['bytes']


def test_a_resume_brings_back_the_whole_history(tmp_path):
    def note_mean(runner):
        toy.record('mean', value=runner.message_hub.get_scalar('train/loss').mean())

    job = Job(tmp_path, epochs=1, validate=False)
    job.launch(drive=long_past, at={5: 'SIGTERM'}, expect=75)
    job.launch(at={12: note_mean})
    stock = job.uninterrupted(drive=long_past, at={12: note_mean})
    assert job.events('mean') == stock.events('mean')
    for path in (stock.work_dir / 'epoch_1.pth', job.checkpoints[-1]):
        buffer = read_checkpoint(str(path))['message_hub']['log_scalars']['train/loss']
        assert len(buffer.data[0]) == LONG + 13


def test_stock_runner_resumes_a_stock_checkpoint_of_ours_without_the_package(tmp_path):
    def forbid_the_package():
        import sys
        for name in [name for name in sys.modules if name.startswith('mm_trainhooks')]:
            sys.modules[name] = None

    job = Job(tmp_path, epochs=2)
    job.launch(drive=long_past, at={14: 'SIGTERM'}, expect=75)
    path = job.work_dir / 'epoch_1.pth'
    with zipfile.ZipFile(path) as archive:
        name, = (name for name in archive.namelist() if name.endswith('data.pkl'))
        assert b'Roomy' not in archive.read(name)
    job.forget_events()
    job.launch(hooks=[], resume=path, before=forbid_the_package,
               env={'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD': '1'})
    assert job.iterations == list(range(12, 24))
