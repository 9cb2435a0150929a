"""What is shared depends on what samples read and on the room that their batches need."""
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from mm_trainhooks.base import contents, throwaway
from mm_trainhooks.base.ranks import Ranks
from mm_trainhooks.data import shared_memory
from mm_trainhooks.data.annotations import sharing
from mm_trainhooks.data.seeding import generator_states

NODES = 5000


class Data:
    def __init__(self, read=len, floats=1):
        self.infos = [dict(id=row) for row in range(300)]
        self.nodes = [dict(x=row) for row in range(NODES)]
        self.maps = {'Boston': {str(row): row for row in range(NODES)}}
        self.read, self.floats = read, floats

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.read(self)
        return np.full(self.floats, self.infos[index]['id'], 'float32')


def share(data, exclude=(), **options):
    return sharing.share([data], Ranks(), exclude, [DataLoader(data, **options)])


@pytest.mark.parametrize('read, name', [
    (lambda data: [data.nodes[row] for row in range(NODES)], 'nodes'),
    (lambda data: list(data.nodes), 'nodes'), (lambda data: data.nodes[1:], 'nodes'),
    (lambda data: {} in data.nodes, 'nodes'), (lambda data: data.nodes + [], 'nodes'),
    (lambda data: [data.maps['Boston'].get(row) for row in range(NODES)], "maps['Boston']"),
    (lambda data: [row in data.maps['Boston'] for row in range(NODES)], "maps['Boston']"),
    (lambda data: sum(data.maps['Boston'].values()), "maps['Boston']")])
def test_each_way_to_read_a_table_is_counted(read, name):
    result = share(Data(read))
    assert len(result.shared) == 2 and result.left[0].startswith(f'Data.{name} is read ')


def test_one_search_in_the_first_sample_does_not_count():
    def read(data):
        if not hasattr(data, 'total'):
            data.total = sum(node['x'] for node in data.nodes)

    assert len(share(Data(read)).shared) == 3


def test_measuring_changes_no_state(tmp_path):
    def read(data):
        data.infos[0]['id'] += 1 + random.random() + np.random.rand() + float(torch.rand(()))
        with counter.get_lock():
            counter.value += 1
        tensor.add_(1)
        assert file.read(1)

    (tmp_path / 'file').write_bytes(bytes(range(99)))
    counter, tensor = multiprocessing.Value('i'), torch.zeros(1).share_memory_()
    data, before = Data(read), contents.digest(generator_states())
    with open(tmp_path / 'file', 'rb', buffering=0) as file:
        assert share(data).unmeasured is None
        assert (file.tell(), counter.value, float(tensor), data.infos[0]['id']) == (0, 0, 0, 0)
    assert contents.digest(generator_states()) == before


class Stream(Data, IterableDataset):
    def __iter__(self):
        return iter(self.infos)


@pytest.mark.parametrize('data, why', [
    (lambda: Data(lambda data: 1 / 0), 'it raised ZeroDivisionError'),
    (lambda: Data(lambda data: os._exit(1)), 'died'), (Stream, 'reading a stream')])
def test_samples_that_cannot_be_measured_end_no_job(data, why):
    result = share(data())
    assert why in result.unmeasured and len(result.shared) == 3


def test_a_process_that_hangs_is_ended():
    def work():
        yield os.getpid()
        time.sleep(600)

    pids, why = throwaway.collect(work, 0.5)
    assert why == 'it took more than 0.5 seconds'
    assert not any(os.path.exists(f'/proc/{pid}') for pid in pids)


@pytest.mark.parametrize('workers, floats, count', [(2, 500_000, 0), (0, 500_000, 3), (2, 500, 3)])
def test_batches_get_their_room_first(monkeypatch, workers, floats, count):
    monkeypatch.setattr(shared_memory, 'free_bytes', lambda: 64 << 20)
    result = share(Data(floats=floats), num_workers=workers, batch_size=4)
    assert len(result.shared) == count
    assert sum("kept for the workers' batches" in each for each in result.left) == 3 - count


@pytest.mark.parametrize('text, excluded', [
    ("Data.maps['Boston']", ["Data.maps['Boston']"]), ('maps["boston"]', ["Data.maps['Boston']"]),
    ('Data.maps', ["Data.maps['Boston']"]), ('nodes', ['Data.nodes']), ('Data.node', [])])
def test_exclude_takes_names_as_people_type_them(text, excluded):
    result = share(Data(), [text])
    assert result.excluded == excluded and len(result.shared) == 3 - len(excluded)
    assert result.unknown == ([] if excluded else [text])
