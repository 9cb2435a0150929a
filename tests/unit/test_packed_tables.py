"""Packed lists and dicts behave as the ones that they replace."""
import copy
import datetime
import functools
import gc
import pickle
import random
from collections import OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.loading import cache_blocks
from mm_trainhooks.base import contents
from mm_trainhooks.base.ranks import Ranks
from mm_trainhooks.data.annotations import sharing
from mm_trainhooks.data.annotations.tables import Packed

COUNT = 300


def shared(**tables):
    holder = SimpleNamespace(**copy.deepcopy(tables))  # which nothing else holds
    return holder, sharing.share([holder], Ranks())


def is_packed(table):
    return issubclass(type(table), Packed)


def outcome(operation, table):
    try:
        return operation(table)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        return type(error)


READS = [len, list, bool, copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)),
         lambda t: t[5], lambda t: t[np.int64(5)], lambda t: t[True], lambda t: t.copy(),
         lambda t: list(reversed(t)), lambda t: t == t.copy(), lambda t: t != [], lambda t: t.nope,
         lambda t: (isinstance(t, list), isinstance(t, dict)), lambda t: 7 in t,
         lambda t: type(t)(), lambda t: is_packed(type(t)(t))]
LIST_READS = [lambda t: t[-1], lambda t: t[COUNT + 50], lambda t: t[250:3:-7], lambda t: t['a'],
              lambda t: t + [1], lambda t: [1] + t, lambda t: t * 2, lambda t: [*t],
              lambda t: random.Random(0).sample(t, 9), lambda t: np.array(t).shape,
              lambda t: t.index({'id': 9}), lambda t: t[torch.tensor(4)],
              lambda t: type(t)(record['id'] for record in t), lambda t: (t < [], t <= t),
              lambda t: (t > [], t >= t[:5])]
SHUFFLE = random.Random(1).shuffle
LIST_EDITS = [lambda t: t.append({'id': -1}), lambda t: t.pop(), lambda t: t.reverse(),
              lambda t: t.sort(key=lambda record: record['id'] % 7), SHUFFLE,
              lambda t: t.__setitem__(3, {'id': 0}), lambda t: t.__delitem__(slice(2)),
              lambda t: t.__iadd__([{'id': 1}]) is t]
DICT_READS = [lambda t: t['é\ud800'], lambda t: t[np.str_('plumless')], lambda t: t['buckeroo'],
              lambda t: t[5.0], lambda t: t[-1], lambda t: t[-2], lambda t: t[[]], dict,
              lambda t: t.get(None, 3), lambda t: t.get(2**70), lambda t: list(t.items()),
              lambda t: list(t.values()), lambda t: t.keys() & {1, 'x'}, lambda t: {**t},
              lambda t: t.fromkeys('ab'),
              lambda t: [list(reversed(view)) for view in (t.keys(), t.values(), t.items())]]
DICT_EDITS = [lambda t: t.update(a=1), lambda t: t.pop(5, None), lambda t: t.setdefault('b', 2),
              lambda t: t.__setitem__(1, 2), lambda t: t.popitem()]


def a_dict():
    # Two pairs of keys with equal hashes: -1 and -2, and two words with one CRC.
    return {key: [row] for row, key in enumerate(
        ['é\ud800', 'plumless', 'buckeroo', -1, -2, 2**70, *range(COUNT)])}


@pytest.mark.parametrize('plain, reads, edits', [
    ([{'id': row} for row in range(COUNT)], LIST_READS, LIST_EDITS),
    (a_dict(), DICT_READS, DICT_EDITS), (OrderedDict(a_dict()), DICT_READS, DICT_EDITS)])
def test_reads_and_edits_of_the_table_itself(plain, reads, edits):
    table = shared(table=plain)[0].table
    assert is_packed(table)
    for edit in (len, *edits):
        ours, theirs = table.copy(), copy.deepcopy(plain)
        assert copy.deepcopy(edit)(ours) == copy.deepcopy(edit)(theirs)
        for read in (*READS, *reads):
            assert outcome(read, ours) == outcome(read, theirs)
        assert ours.edits == (edit is not len)
    assert table == plain


def test_records_come_back_as_they_were():
    cloud = np.arange(12, dtype='float32').reshape(3, 4)
    record = dict(
        arrays=[cloud, cloud.T, cloud[:, ::2], cloud[:0], cloud.astype('>f8'), cloud > 3,
                np.array(['car', 'é']), np.array(2.5), np.array([{}, None]),
                np.array(['2020-01-01'], 'datetime64[D]').astype(str)],
        scalars=[np.float32(0.1), np.float64(0.1), np.uint64(2**63), np.bool_(True), np.str_('a'),
                 np.float16(0.1), None, b'', 1j],
        others=(Path('a'), datetime.date(2020, 1, 1), {1}, OrderedDict(a=1)))
    holder = SimpleNamespace(table=[pickle.loads(pickle.dumps(record, 5)) for _ in range(COUNT)])
    sharing.share([holder], Ranks())
    table = holder.table
    got = table[7]
    assert is_packed(table) and contents.digests(got) == contents.digests(record)
    assert got['others'] == record['others']
    assert list(map(type, got['scalars'])) == list(map(type, record['scalars']))
    got['arrays'][0] += 1
    assert (table[7]['arrays'][0] == cloud + 1).all() and (table[8]['arrays'][0] == cloud).all()


def test_edits_of_a_deep_copy_last_and_stay_in_it():
    holder, _ = shared(rows=[[row] for row in range(COUNT)], by_key=a_dict())
    holder.again = holder.rows
    twin = copy.deepcopy(holder)
    twin.rows[0].append(1)
    twin.by_key[0].append(1)
    assert twin.again[0] == [0, 1] and twin.by_key[0] == [6, 1]
    assert is_packed(holder.rows) and holder.rows[0] == [0] and holder.by_key[0] == [6]


def test_indexes_of_a_list_hold_no_second_copy():
    annotations = [{'id': row, 'polygon': [row / 7] * 200} for row in range(2 * COUNT)]
    by_image = defaultdict(list, {row: annotations[2 * row:2 * row + 2] for row in range(COUNT)})
    alone = shared(annotations=annotations)[1].node_bytes
    coco, result = shared(anns={each['id']: each for each in annotations}, by_image=by_image,
                          dataset={'annotations': annotations})
    assert len(result.shared) == 3 and result.node_bytes < 1.1 * alone
    assert coco.anns[9] == annotations[9] and coco.by_image == by_image
    assert coco.by_image['none'] == [] and list(coco.by_image)[-1] == 'none'


def test_tables_of_tables_and_of_datasets_are_packed_one_level_down():
    frames = [bytes(1000 + row) for row in range(COUNT)]
    parts = [SimpleNamespace(infos=list(range(COUNT)), code=torch.zeros(1)) for _ in range(COUNT)]
    holder, _ = shared(scenes=[frames] * COUNT, parts=parts)
    assert is_packed(holder.scenes[1]) and all(is_packed(part.infos) for part in holder.parts)


def test_a_short_list_of_big_records_is_packed():
    samples = [{'boxes': [f'{row}/{box:032}' for box in range(100)]} for row in range(50)]
    assert is_packed(shared(samples=samples)[0].samples)


def test_what_stays_as_it_is():
    common, held = np.zeros(10**4), list(range(COUNT))
    tables = dict(tensors=[torch.zeros(1)] * COUNT, functions=[{'f': lambda: 0}] * COUNT,
                  common=[{'id': row, 'map': common} for row in range(COUNT)],
                  pairs={(row, row): row for row in range(COUNT)}, held=held, pair=(held, 1),
                  small=[{}] * 5)
    holder, result = shared(**tables)
    assert not any(map(is_packed, vars(holder).values()))
    assert not result.shared and len(result.left) == 5 and 'elsewhere' not in str(result.left)


@pytest.mark.parametrize('hold', [
    lambda table: SimpleNamespace(order=table), lambda table: lambda: table, iter,
    lambda table: table.sort, lambda table: functools.partial(len, table),
    lambda table: deque([table]), lambda table: [{'order': table} for _ in range(COUNT)]])
@pytest.mark.parametrize('inside', [False, True])
def test_a_table_with_another_holder_stays_one_object(hold, inside):
    dataset = SimpleNamespace(order=list(range(COUNT)), infos=list(range(COUNT)))
    other = SimpleNamespace()
    (dataset if inside else other).holder = hold(dataset.order)
    result = sharing.share([dataset, dataset], Ranks())
    assert is_packed(dataset.infos)
    if is_packed(dataset.order):
        assert dataset.holder.order is dataset.order
    else:
        assert result.left[0].startswith('SimpleNamespace.order is also held elsewhere')


def test_garbage_is_no_holder():
    dataset = SimpleNamespace(order=list(range(COUNT)))
    garbage = [dataset.order]
    garbage.append(garbage)
    gc.collect()  # into the oldest generation, where it will lie for long
    del garbage
    assert sharing.share([dataset], Ranks()).shared


def test_datasets_of_one_class_have_their_tables_named_once():
    datasets = [SimpleNamespace(infos=list(range(size)), tensors=[torch.zeros(1)] * size)
                for size in (COUNT, COUNT + 1)]
    result = sharing.share(datasets, Ranks())
    assert result.shared == ['SimpleNamespace.infos'] and len(result.left) == 1
    assert all(is_packed(dataset.infos) for dataset in datasets)


def test_the_memory_goes_with_the_last_table():
    gc.collect()
    before = cache_blocks()
    table = shared(table=list(range(COUNT)))[0].table
    assert len(cache_blocks()) == len(before) + 1
    del table
    assert cache_blocks() == before
