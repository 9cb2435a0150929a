"""An edit of a shared record does what it does in an ordinary table."""
import copy
import dataclasses
import gc
import multiprocessing
import os
import pickle
import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mm_trainhooks.base.ranks import Ranks
from mm_trainhooks.data.annotations import loans, sharing
from mm_trainhooks.data.annotations.tables import Packed

COUNT = 300


@dataclasses.dataclass
class Pose:
    angles: list


def dataset():
    """With a list, three indexes of it, parts that records share, and a record held outside."""
    calibrations, labels = [[0.0], [1.0]], np.zeros((COUNT, 2))
    infos = [dict(id=row, label=0, cams={'front': {'tags': ['é']}}, box=np.zeros(4),
                  grid=np.zeros((2, 3), order='F'), pair=([], 1), pose=Pose([0]),
                  calibration=calibrations[row % 2], labels=labels[row], size=(1, 2))
             for row in range(COUNT)]
    for info in infos[::2]:  # records of only dicts, lists and arrays are checked in another way
        info.update(grid=np.zeros((2, 3)), pair=[[], 1], pose={'angles': [0]})
    return SimpleNamespace(
        infos=infos, by_id={each['id']: each for each in infos}, kept=infos[10:],
        groups=defaultdict(list, {row: infos[row:row + 2] for row in range(COUNT)}),
        labels=labels, held=[infos[5], infos[6]['cams']])


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()  # sharing collects garbage, which takes long with all of torch in memory
    yield
    gc.unfreeze()


def shared():
    data = dataset()
    assert len(sharing.share([data], Ranks()).shared) == 4
    return data


def plain(value):
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.tolist()
    if isinstance(value, dict):
        return [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return plain(vars(value)) if isinstance(value, (Pose, SimpleNamespace)) else value


def edit(part, number):
    if isinstance(part, dict):
        part['label'] = number
    elif isinstance(part, list):
        part.append(number)
    else:
        part += number


def fields(pose):
    return getattr(pose, '__dict__', pose)


PARTS = [lambda r: r, lambda r: r['cams'], lambda r: r['cams']['front']['tags'], lambda r: r['box'],
         lambda r: r['box'][1:][1:], lambda r: torch.from_numpy(r['box']), lambda r: r['grid'][0],
         lambda r: r['pair'][0], lambda r: fields(r['pose'])['angles'], lambda r: fields(r['pose']),
         lambda r: r['calibration'], lambda r: r['labels']]


def act(data, draw):
    row, other, number = draw.randrange(20), draw.randrange(20), draw.randrange(1, 99)
    record = draw.choice([lambda: data.infos[row], lambda: data.by_id[row], lambda: data.kept[row],
                          lambda: data.groups[row][0], lambda: data.infos[row:row + 1][0]])()
    part = draw.choice(PARTS)(record)
    draw.choice([
        lambda: edit(part, number), lambda: data.held.append(part),
        lambda: edit(draw.choice(data.held), number), lambda: edit(data.held[-1], number),
        lambda: len(data.held) > 2 and data.held.pop(), lambda: edit(data.labels, number),
        lambda: record.update(cams=data.infos[other]['cams']),
        lambda: record.update(corner=record['box'][:2]),
        lambda: record.update(feature=torch.full((2,), number)),
        lambda: data.groups[draw.choice([row, -1 - row])].append(record),
        lambda: data.held.append(data.groups[row]),
        lambda: sum(each['id'] for each in data.infos), loans.take_back_all,
        lambda: number > 90 and data.kept.reverse()])()


@pytest.mark.parametrize('seed', range(12))
def test_any_edits_give_what_ordinary_tables_give(seed):
    ours, theirs = shared(), dataset()
    for data in (ours, theirs):
        draw = random.Random(seed)
        for _ in range(200):
            act(data, draw)
    assert plain(ours) == plain(theirs)


@pytest.mark.parametrize('row, own', [(7, False), (8, False), (8, True)])
@pytest.mark.parametrize('part_of', PARTS)
def test_edits_counts_each_change_and_no_read(part_of, row, own):
    data = shared()
    if own:
        data.infos.append(dict(lock=threading.Lock()))
    counts = [(data.infos.edits, data.by_id.edits)]
    part = part_of(data.infos[row])
    for number in (1, 2):
        assert sum(each['id'] for each in data.by_id.values()) and data.groups[3]
        assert (data.infos.edits, data.by_id.edits) == counts[-1]
        edit(part, number)
        counts.append((data.infos.edits, data.by_id.edits))
        assert all(now != before for now, before in zip(counts[-1], counts[-2]))


@pytest.mark.parametrize('row', [7, 8])
@pytest.mark.parametrize('part_of', PARTS)
def test_a_part_that_is_held_for_long_is_still_the_records(part_of, row):
    ours, theirs = shared(), dataset()
    for data in (ours, theirs):
        part = part_of(data.infos[row])
        loans.take_back_all()
        edit(part, 1)
        del part
        loans.take_back_all()
    assert plain(ours.infos[row]) == plain(theirs.infos[row])


def test_records_that_nobody_holds_are_let_go_edited_or_not():
    data = shared()
    for row, info in enumerate(data.infos):
        info['box'] += row % 2
        assert data.groups[row][0] is info is data.by_id[row]
    assert len(data.infos._rows._lent) < COUNT / 2
    del info
    loans.take_back_all()
    assert list(data.infos._rows._lent) == [5]
    assert {5, *data.infos._rows._edited} == set(range(1, COUNT, 2))


def test_threads_lose_no_edit():
    data = shared()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: data.infos[row // 8]['pair'][0].append(row), range(8 * COUNT)))
    assert {len(info['pair'][0]) for info in data.infos} == {8}


def test_a_list_whose_records_something_else_holds_stays_as_it_is():
    data = dataset()
    elsewhere = data.infos[:]
    result = sharing.share([data], Ranks())
    assert not result.shared and 'has records that are also held elsewhere' in result.left[0]
    assert data.infos[0] is elsewhere[0]


@pytest.mark.parametrize('send', [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_a_copy_has_the_edits_and_its_indexes_stay_linked(send):
    data = shared()
    data.infos[20]['label'] = 1
    twin = send(data)
    twin.by_id[20]['label'] += 1
    assert (data.infos[20]['label'], twin.infos[20]['label']) == (1, 2)


def test_a_spawned_worker_gets_the_edits(monkeypatch):
    data = shared()
    data.codes, data.untouched = np.zeros(1 << 20, np.uint8), np.ones(1 << 20, np.uint8)
    sharing.share([data], Ranks())
    data.codes[-1] = data.infos[20]['label'] = 1
    data.groups[-1].append(data.infos[21])
    loans.take_back_all()
    # What multiprocessing does when it starts a worker, without the new interpreter.
    starter = SimpleNamespace(duplicate_for_child=os.dup,
                              DupFd=lambda number: SimpleNamespace(detach=number.__int__))
    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing.context._tls, 'spawning_popen', starter, raising=False)
        sent = pickle.dumps(data)
    twin = pickle.loads(sent)
    assert len(sent) < 1.2 * (1 << 20) and issubclass(type(twin.infos), Packed)
    assert plain(twin) == plain(data) and twin.groups[-1][0] is twin.infos[21]
    twin.infos[0]['calibration'].append(2)
    assert twin.infos[2]['calibration'] == [0, 2] and twin.infos[5] is twin.held[0]
