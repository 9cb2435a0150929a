import collections
import io
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from mm_trainhooks.checkpoints import config_diff, reading, store
from mm_trainhooks.checkpoints.plain import from_plain, to_plain
from mm_trainhooks.checkpoints.snapshot import Snapshotter
from mm_trainhooks.checkpoints.weights import nonfinite


def test_state_keeps_its_types_through_a_file_that_loads_with_weights_only(tmp_path):
    state = {
        'arrays': [np.arange(6, dtype='float16').reshape(2, 3), np.array(['a', 'é']),
                   np.random.RandomState(0).get_state()[1], np.zeros((0, 2), 'uint16')],
        'scalars': (np.float32(0.1), np.float64(0.1), np.int8(3), np.bool_(True), None),
        'set': {(1, np.int64(2))}, 'deque': collections.deque([{1}], 5), 7: range(1, 9, 2),
        'bytes': b'\xff\x00', 'path': Path('a b'), 'counter': collections.Counter('aab'),
        'lists': collections.defaultdict(list, a=[np.float32(1)])}
    plain, conversions = to_plain(state, lambda keys, value: pytest.fail(str(keys)))
    store.write({'plain': plain, 'conversions': conversions}, tmp_path / 'é.pth')
    safely = dict(weights_only=True) if torch.__version__ >= '2' else {}
    loaded = torch.load(tmp_path / 'é.pth', **safely)
    assert repr(from_plain(loaded['plain'], loaded['conversions'])) == repr(state)


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize('zipped', [True, False])
@pytest.mark.parametrize('payload', [
    Calls(os.getpid), Calls(eval, '1'), Calls(getattr, collections.OrderedDict, '__subclasses__'),
    Calls(torch.load, 'x'), Calls(pickle.loads, b'N.'), Calls(torch.storage._load_from_bytes, b''),
    np.array([None])])
def test_calls_beyond_the_allow_list_are_refused(tmp_path, payload, zipped):
    path = tmp_path / 'x.pth'
    torch.save({'meta': {'iter': 3, 'payload': payload}, 'state_dict': {'w': torch.ones(1)}}, path,
               _use_new_zipfile_serialization=zipped)
    assert reading.read_meta(path)['iter'] == 3
    with pytest.raises(reading.UntrustedCheckpointError, match='MM_TRAINHOOKS_TRUST'):
        reading.read(path, {})


@pytest.mark.parametrize('zipped', [True, False])
def test_ordinary_contents_load(tmp_path, zipped):
    content = {'weights': torch.nn.BatchNorm1d(2).state_dict(), 'half': torch.ones(2).bfloat16(),
               'parameter': torch.nn.Parameter(torch.ones(1)), 'array': np.eye(2),
               'score': np.float64(0.5), 'names': {'a'}, 'gpus': range(2), 'dtype': torch.int8}
    torch.save(content, tmp_path / 'x.pth', _use_new_zipfile_serialization=zipped)
    assert repr(reading.read(tmp_path / 'x.pth', {})) == repr(content)


def test_no_flipped_bit_goes_unnoticed():
    content = {'meta': {'iter': 5, 'epoch': 0}, 'weights': torch.arange(300.0)}
    file = io.BytesIO()
    torch.save(content, file)
    draw, noticed = random.Random(0), 0
    for _ in range(400):
        data = bytearray(file.getvalue())
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            loaded = reading.load(io.BytesIO(data), 'x.pth', {})
        except reading.UnusableCheckpointError:
            noticed += 1
        else:  # the bit was padding
            assert repr(loaded) == repr(content)
    assert noticed > 200


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
def test_snapshots_reuse_their_buffers_and_keep_ties_and_layout(device):
    weight = torch.randn(2, 3, 4, 4, device=device).to(memory_format=torch.channels_last)
    state = {'a': weight, 'tied': weight, 'others': [weight + 1, weight + 2]}
    snapshotter = Snapshotter()
    first = snapshotter.take(state)
    addresses = [tensor.data_ptr() for tensor in (first['a'], *first['others'])]
    weight += 5
    assert not torch.equal(first['a'], weight.cpu())
    second = snapshotter.take(state)
    assert [tensor.data_ptr() for tensor in (second['a'], *second['others'])] == addresses
    assert second['a'] is second['tied']
    assert torch.equal(second['a'], weight.cpu())
    assert second['a'].stride() == weight.stride()
    assert device == 'cpu' or second['a'].is_pinned()


def test_large_finite_weights_are_not_taken_for_infinite():
    assert nonfinite({'large': torch.full((9,), 3e38), 'nan': torch.tensor([1, float('nan')]),
                      'count': torch.tensor(3)}) == ['nan']


def test_config_changes_are_found_without_running_either_config():
    old = "a = dict(b=[dict(c=1), dict(d=(1, 2))], e='x')\nf = exit()\ng = dict({'k 1': -1})"
    new = "a = dict(b=[dict(c=2), dict(d=[1, 2])])\nf = exit()\ng = dict({'k 1': None})"
    assert config_diff.changes(old, new) == {
        'a.b[0].c': ('1', '2'), 'a.e': ("'x'", '(not set)'), 'g.k 1': ('-1', 'None')}
