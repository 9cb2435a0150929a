"""What the resume check records of a step, and how it judges two records."""
import copy
import math
import pickle
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from mm_trainhooks.data import sample_order
from mm_trainhooks.resume.check.comparing import ON_A_CPU, ON_A_GPU, compare
from mm_trainhooks.resume.check.record_file import RecordFile
from mm_trainhooks.resume.check.steps import StepRecorder
from mm_trainhooks.run.events import Position, Step

STORED = Path(__file__).with_name('resume_check_format_1')  # never remake it
MODEL = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
RUN = types.SimpleNamespace(model=MODEL, optimizers=[torch.optim.Adam(MODEL.parameters())])


def record_of(batch=None, outputs=None, indices=None, meanwhile=lambda: None):
    step = Step(Position(), batch, indices, outputs)
    recorder = StepRecorder(RUN, step)
    meanwhile()
    recorder.note_outputs(RUN, step)
    recorder.end(RUN, step)
    return recorder.read()


def test_odd_batches_and_outputs_are_recorded():
    circle = []
    circle.append(circle)
    batch = [torch.zeros(0, 7), torch.tensor(1.0), np.array(2), np.zeros((3, 0)), circle, None,
             torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse(), np.array(['a']),
             torch.ones(2, dtype=torch.complex64), torch.ones(2, requires_grad=True), object(),
             torch.ones(2, device='meta'), iter([1]), np.array([{}, 1], dtype=object), 'a.png']
    outputs = {'loss': np.float32(2), 'loss_map': torch.ones(3), 'loss_name': 'focal', 'time': 3.0,
               'log_vars': {'Loss_aux': [torch.ones(1, 1)], 'loss_none': None}}
    record = record_of(batch, outputs, [{'idx': 3, 'aug': object()}])
    assert len(record['batch']) == 7
    assert record['losses'] == {'loss': 2, 'log_vars.Loss_aux[0]': 1}
    assert record == record_of(batch, outputs, [{'idx': 3, 'aug': object()}])
    assert record_of(outputs=object())['losses'] == {}


def test_a_huge_batch_is_sampled_and_never_copied():
    terabytes = torch.ones(1).expand(256, 3, 10**5, 10**4)
    record = record_of([terabytes, np.broadcast_to(1, (10**6, 10**6)), *[torch.ones(2)] * 10**5])
    assert len(record['batch']) == 64


def test_each_sample_counts_and_a_change_in_place_does_not():
    images = torch.rand(32, 3, 64, 64)
    original = record_of(images.clone())
    assert record_of(images, meanwhile=lambda: images[17].add_(1)) == original
    assert record_of(images) != original


def test_data_that_was_rounded_in_another_way_is_the_same_data():
    points = np.random.RandomState(0).randn(30000, 4).astype('float32')
    rounded = np.where(np.arange(30000)[:, None] % 3, points, np.nextafter(points, 9))
    before = record_of(points, {'loss': 1.0})
    for batch, word in ((rounded, 'close'), (points * [1, -1, 1, 1], 'differs')):
        after = record_of(batch.astype('float32'), {'loss': 1.000001})
        assert after['batch'] != before['batch']
        assert compare([[before]], [[after]], ON_A_CPU).word == word


def steps(count=3):
    return [dict(iteration=number + 1, skipped=False, indices=f'[{number}]', variances=[],
                 sums={},
                 batch={'x': '[4, 8] a', 'worker': '[4] a'}, rates={'lr': 0.1},
                 losses={'loss_cls': 1.0, 'loss_tiny': 1e-9, 'loss_aux': math.nan},
                 weights_before=[[1.0 + number] * 2] * 5, weights=[[2.0 + number] * 2] * 5)
            for number in range(count)]


@pytest.mark.parametrize('noise, step, edits, word', [
    (ON_A_CPU, 0, {}, 'identical'),
    (ON_A_CPU, 0, {'batch': {'x': '[4, 8] b'}}, 'identical'),  # nothing that trains has read it
    (ON_A_CPU, 1, {'indices': '[9]'}, 'differs'),
    (ON_A_CPU, 2, {'rates': {'lr': 0.1000001}}, 'differs'),
    (ON_A_CPU, 0, {'losses': {'loss_aux': 1.0}}, 'differs'),
    (ON_A_CPU, 0, {'losses': {'loss_tiny': 3e-9}}, 'close'),
    (ON_A_CPU, 2, {'losses': {'loss_cls': 1.001}}, 'differs'),
    (ON_A_GPU, 2, {'losses': {'loss_cls': 1.1}}, 'close'),
    (ON_A_GPU, 2, {'losses': {'loss_cls': 2.0}}, 'differs'),
    (ON_A_GPU, 0, {'losses': {'loss_cls': 1.01}}, 'differs'),
    (ON_A_GPU, 0, {'losses': {'loss_cls': 1.0001}, 'batch': {'worker': '[4] b'}}, 'close'),
    (ON_A_GPU, 0, {'losses': {'loss_cls': 1.0001}, 'batch': {'x': '[4, 8] b'}}, 'differs'),
    (ON_A_GPU, 0, {'weights': [[2.0, 2.0]] * 4 + [[0.0, 0.0]]}, 'close'),
    (ON_A_GPU, 0, {'weights': [[2.2, 2.2]] * 5}, 'differs')])
def test_what_noise_explains(noise, step, edits, word):
    after = copy.deepcopy(steps())
    for key, value in edits.items():
        after[step][key] = {**after[step][key], **value} if isinstance(value, dict) else value
    verdict = compare([steps(), steps()], [steps(), after], noise)
    assert verdict.word == word
    assert (verdict.first, verdict.rank) == ((step + 1, 1) if word == 'differs' else (1, 0))


def test_a_stored_file_opens_for_its_own_run_and_launch(tmp_path):
    before = RecordFile(STORED, 0, 'a1b2c3d4', 24).following('0f0f0f0f', 5)
    assert [each['iteration'] for each in before] == [6, 7]
    assert compare([before], [before], ON_A_CPU).word == 'identical'
    assert not RecordFile(STORED, 0, 'a1b2c3d4', 24).following('another', 5)
    assert not RecordFile(STORED, 0, 'another', 24).following('0f0f0f0f', 5)

    shutil.copytree(STORED, tmp_path / 'work')
    path = tmp_path / 'work/resume_check/rank0.json'
    path.write_text(path.read_text().replace('"losses": {', '"losses": {"loss_x": null, '))
    file = RecordFile(tmp_path / 'work', 0, 'a1b2c3d4', 2)
    assert not file.following('0f0f0f0f', 5)
    for record in steps(3):
        file.add('new', record)
    again = RecordFile(tmp_path / 'work', 0, 'a1b2c3d4', 2)
    assert (len(again.following('new', 0)), len(again.following('new', 1))) == (0, 2)


class Holding:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        raise SystemExit('a sample was loaded')


def pandas():
    return pytest.importorskip('pandas')


def serialized(rows):
    pickles = [pickle.dumps({'img_path': f'/data/{row}/image.png'}) for row in rows]
    return Holding(data_bytes=np.frombuffer(b''.join(pickles), np.uint8), data_list=[],
                   data_address=np.cumsum(list(map(len, pickles))))


@pytest.mark.parametrize('make', [
    serialized, list, lambda rows: Holding(indices=np.array(rows)),
    lambda rows: Holding(indices=torch.tensor(rows)),
    lambda rows: Holding(files={index: f'{row}.png' for index, row in enumerate(rows)},
                         labels={f'{row}.png': 0 for row in rows}),
    lambda rows: Holding(table=pandas().DataFrame({'file': list(map(str, rows)), 'label': 0})),
    lambda rows: Holding(files=pandas().Series(list(map(str, rows)))),
    lambda rows: Holding(names=np.array(list(map(str, rows)))),
    lambda rows: Holding(samples=[(Path(f'{row}.jpg'), 0) for row in rows]),
    lambda rows: Holding(datasets=[Holding(infos=[{'lidar': {'id': str(row)}} for row in rows])])])
def test_another_order_of_samples_shows_in_the_fingerprint(make):
    rows = list(range(1000))
    one, same, other = (sample_order.fingerprint(make(each)) for each in (rows, rows, rows[::-1]))
    assert not sample_order.reordered(one, same)
    assert len(sample_order.reordered(one, other)) == 1


def test_the_order_of_an_mmengine_dataset_shows_without_its_pipeline():
    class Listed(pytest.importorskip('mmengine.dataset').BaseDataset):
        def load_data_list(self):
            return [{'img_path': name} for name in self.metainfo['names']]

    one, other = (sample_order.fingerprint(Listed(metainfo={'names': names}, pipeline=[sys.exit]))
                  for names in ('abc', 'acb'))
    assert sample_order.reordered(one, other) == ['Listed.data_list']


def test_what_is_no_order_of_samples_does_not_show():
    def make(root, names):
        return Holding(cache=np.random.default_rng().random((1000, 2)), tokens=set(names), infos=[
            {**dict.fromkeys(names, 1), 'path': f'{root}/{row}.jpg', 'classes': names}
            for row in range(1000)])

    old, new = map(sample_order.fingerprint, (make('/old', ['a', 'b']), make('new/é', ['b', 'a'])))
    assert len(old) == 2 and not sample_order.reordered(old, new)
    loading = type('Loading', (list,), {'__getitem__': Holding.__getitem__})(range(9))
    assert sample_order.fingerprint(iter([])) == sample_order.fingerprint(loading) == {}


def test_fingerprints_stay_as_checkpoints_hold_them():
    assert sample_order.fingerprint(Holding(ids=list(range(1000)), flags=np.arange(1000) % 3)) == {
        '0:Holding.ids': ['1879822321aac377'], '0:Holding.flags': ['4025892319', '1712984106']}
