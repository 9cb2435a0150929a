"""The ledger's file, the loss watch, what pruning keeps, and how evidence is weighed."""
import json
import math
import random
from pathlib import Path

import pytest

from mm_trainhooks.checkpoints.rewind import Rewind
from mm_trainhooks.hooks import RecoveryHook
from mm_trainhooks.recovery import ledger
from mm_trainhooks.recovery.budgets import Budgets
from mm_trainhooks.recovery.casebook import MOST_IDLE_LAUNCHES, Casebook, Failure
from mm_trainhooks.recovery.ledger import Incident, Ledger, LedgerError
from mm_trainhooks.recovery.loss_watch import LossWatch, Update


def write(folder, *entries):
    (folder / ledger.NAME).write_text(json.dumps({'format': 1, 'incidents': entries}))


def test_format_1_opens_and_its_entries_are_written_as_they_were(tmp_path):
    entries = [
        dict(kind='sample', iterations=[17, 53], rank=0, samples=[{'idx': 7}], source='Load',
             files=['données/\udcff 7.jpg'], error='OSError: "x"\n', action='replaced'),
        dict(kind='divergence', iterations=['90-120'], action='undone', comment='by hand')]
    write(tmp_path, *entries)
    with Ledger(tmp_path, [], pytest.fail).editing() as incidents:
        incidents.append(Incident('step', [(5, 5)]))
    assert json.loads((tmp_path / ledger.NAME).read_bytes()) == {
        'format': 2, 'incidents': [*entries, dict(kind='step', iterations=[5],
                                                  action='passed over')]}


def test_the_summary_says_when_many_samples_come_from_few_files():
    def failed(*files):
        return [Incident('sample', [(at, at)], files=each) for at, each in enumerate(files, 1)]

    assert ledger.summary([*failed(['a'], ['a'], ['a']), Incident('step', [(9, 9)])]) == (
        '3 samples from 1 file (replaced), 1 step (passed over)')
    assert ledger.summary(failed(['a'], ['b'])) == '2 samples (replaced)'
    assert ledger.summary(failed(['a'], [])) == '2 samples (replaced)'


def test_format_2_opens_with_every_field():
    """The file must keep working: never remake it."""
    folder = Path(__file__).with_name('ledger_format_2')
    stored = json.loads((folder / ledger.NAME).read_bytes())['incidents']
    assert [each.stored() for each in ledger.read(folder)] == stored
    assert [(each.kind, each.fatal, each.in_force) for each in ledger.read(folder)] == [
        ('sample', True, True), ('step', None, True), ('divergence', None, False)]


@pytest.mark.parametrize('text, words', [
    ('{"incidents": [{"kind": "step", "iterations": 3, "iterations": 4}]}', 'is given twice'),
    ('{"incidents": [{"kind": "step", "iterations": 3, "Iterations": 4}]}', 'is given twice'),
    ('{"incidents": [], "incidents": []}', 'is given twice'),
    ('{"incidents": [], "kind": "step", "iterations": 3}', '"kind" stands outside'),
    ('{"incidents": [], "incident": [{"kind": "step"}]}', '"incident" stands outside'),
    ('{"format": null, "incidents": []}', 'write "format": 2'),
    ('{"format": 3, "incidents": []}', 'Upgrade'), ('[' * 99, 'nested')])
def test_a_file_that_could_be_misread_is_refused(tmp_path, text, words):
    (tmp_path / ledger.NAME).write_text(text)
    with pytest.raises(LedgerError, match=words):
        ledger.read(tmp_path)


def test_flags_and_remarks_as_people_type_them(tmp_path):
    (tmp_path / ledger.NAME).write_text(json.dumps({'comment': 'by hand', 'incidents': [
        dict(kind='sample', iterations=3, samples=7, drawn=word) for word in ('True', 'false')]}))
    assert [each.drawn for each in ledger.read(tmp_path)] == [True, None]


@pytest.mark.parametrize('entry, words', [
    (dict(kind='sample', iterations=3, samples=7, drawn='maybe'), 'give true or false'),
    (7, 'no object'), (dict(kind='step'), '"iterations" has null'),
    (dict(kind=['step'], iterations=3), '"kind" is'),
    (dict(kind='step', iteration=3), '"iteration" is unknown'),
    *((dict(kind='step', iterations=value), '"iterations" has')
      for value in (0, -3, 2.5, True, [], '9-3', [[3, 9]])),
    (dict(kind='step', iterations=3, action='dropped'), 'use "passed over"'),
    (dict(kind='step', iterations=3, rank='all'), '"rank" is "all"'),
    (dict(kind='sample', iterations=3), '"samples" is missing')])
def test_a_mistake_names_its_entry(tmp_path, entry, words):
    write(tmp_path, dict(Kind='STEP', iterations=['3', '5 to 9'], action='passed_over'), entry)
    with pytest.raises(LedgerError, match=f'incident 2, .*{words}'):
        ledger.read(tmp_path)


def test_a_slip_while_the_job_runs_loses_nothing(tmp_path):
    warnings = []
    record = Ledger(tmp_path, [Incident('step', [(5, 5)])], warnings.append)
    (tmp_path / ledger.NAME).write_text('{"incidents": [,]}')
    with record.editing() as incidents:
        incidents.append(Incident('update', [(8, 8)]))
    assert [each.first for each in ledger.read(tmp_path)] == [5, 8]
    assert 'line 1 column 16' in warnings[0]
    assert (tmp_path / 'recovery.json.invalid').read_text() == '{"incidents": [,]}'


def first_rise(loss, rate=lambda step: 0.1, steps=1500, epoch_at=None):
    watch, noise = LossWatch(4.0), random.Random(0)
    for step in range(1, steps):
        rise = watch.note(Update(step, loss(step, noise), rate(step), step == epoch_at), {})
        if rise:
            (watch.accept if watch.explain(rise) else watch.hold)(rise)
        if watch.lasting(250):
            return watch.lasting(0)
        if step % 97 == 0:
            watch, state = LossWatch(4.0), watch.state_dict()
            watch.load_state_dict(state)
    return None


def falling(step, noise):
    return (2.3 * math.exp(-step / 80) + 1e-4) * noise.lognormvariate(0, 0.7)


@pytest.mark.parametrize('loss, options', [
    (falling, {}),
    (lambda step, noise: falling(step, noise) * (100 if step > 1000 else 1), {}),
    (lambda step, noise: noise.gauss(0.3 * math.sin(step / 50), 0.1), {}),
    (lambda step, noise: -5 + falling(step, noise), {}),
    (lambda step, noise: 0.0, {}),
    (lambda step, noise: falling(step, noise) + 1e4 * (700 <= step < 730), {}),
    (lambda step, noise: falling(step % 500, noise),
     dict(rate=lambda step: 1 + math.cos(math.pi * (step % 500) / 500))),
    (lambda step, noise: 1 + 9 * (step >= 700), dict(epoch_at=700))],
    ids=['falling', 'near zero', 'across zero', 'negative', 'zero', 'heals', 'restarts', 'switch'])
def test_a_healthy_loss_is_no_divergence(loss, options):
    assert first_rise(loss, **options) is None


@pytest.mark.parametrize('seed', range(5))
def test_hard_scenes_in_a_stream_are_no_divergence(seed):
    draw = random.Random(seed)
    scenes = [draw.lognormvariate(0, 0.7) for _ in range(150)]
    assert first_rise(lambda step, noise: scenes[step // 40] * noise.lognormvariate(0, 0.2),
                      steps=6000) is None


def test_one_long_hard_scene_is_no_divergence():
    assert first_rise(lambda step, noise: 1 + 9 * (700 <= step < 900)) is None


@pytest.mark.parametrize('loss, latest', [
    (lambda step, noise: falling(step, noise) if step < 700 else noise.gauss(2.3, 0.1), 700),
    (lambda step, noise: -1 + 0.1 * noise.random() + 10 * (step >= 700), 700),
    (lambda step, noise: 1.1 ** max(step - 700, 0), 710),
    (lambda step, noise: 1 + 50 * (step >= 700 and step % 8 != 5), 700)],
    ids=['collapse', 'negative', 'gradual', 'with lucky batches'])
def test_a_divergence_is_found_at_its_onset(loss, latest):
    assert 697 <= first_rise(loss).onset <= latest


@pytest.mark.parametrize('every', [1, 7, 60, 1000])
def test_pruning_keeps_a_checkpoint_within_reach_and_few_others(every):
    rewind, kept = Rewind(reach=280), []
    for now in range(1, 5000, every):
        kept = sorted({now, *kept[-1:], *rewind.anchors(zip(kept, kept), now)})
        assert max(now - 420 - 2 * every, 0) <= kept[0] <= max(now - 280, 1) and len(kept) <= 5


def test_a_checkpoint_is_outdated_by_what_it_trained():
    rewind = Rewind([(10, 20), (15, 30)])
    assert [rewind.outdates(iteration, [(10, 12), (13, 20)]) for iteration in (9, 20, 21)] == [
        False, False, True]
    assert not rewind.outdates(99, [(5, 40)])


def test_a_checkpoint_that_left_out_restored_iterations_is_outdated():
    rewind = Rewind(restored=[(10, 20)])
    assert [rewind.outdates(iteration, [[10, 20]]) for iteration in (9, 10)] == [False, True]
    assert not rewind.outdates(99, [])


@pytest.mark.parametrize('witnessed, after_training, launches', [
    (True, [True] * 9, 2), (False, [True] * 9, 3), (True, [True] + [False] * 8, 3),
    (True, [False] * 9, 4), (False, [True] + [False] * 8, 5)])
def test_how_many_failures_convict_a_step(tmp_path, witnessed, after_training, launches):
    guilty = []
    for trained in after_training:
        casebook = Casebook.read(tmp_path)
        suspect = casebook.add(Failure(Incident('step', [(7, 7)]), witnessed, trained))
        guilty.append(suspect.is_guilty)
        casebook.write(tmp_path)
    assert guilty.index(True) + 1 == launches < MOST_IDLE_LAUNCHES


@pytest.mark.parametrize('max_samples, size, most', [(None, 32, 5), (None, 1000, 50),
                                                     (None, 10 ** 6, 100), (20, 32, 20)])
def test_the_share_of_the_dataset_that_may_be_replaced(max_samples, size, most):
    budgets, incidents = Budgets(max_samples, 20, 3, lambda: size), []
    endings = [budgets.admit(incidents, Incident('sample', [(1, 1)], samples=[index],
                                                 error=f'KeyError: {index}'))
               for index in range(most + 1)]
    assert not any(endings[:-1])
    assert f'{most + 1} of {most + 1} failed with KeyError: 0' in endings[-1]


def test_samples_that_share_a_file_count_once_up_to_a_fifth_of_the_dataset():
    budgets, incidents = Budgets(None, 20, 3, lambda: 60), []
    endings = [budgets.admit(incidents, Incident('sample', [(1, 1)], samples=[index],
                                                 files=['3.bin'], error='ValueError'))
               for index in range(13)]
    assert not any(endings[:-1]) and 'max_samples=12 is used up' in endings[-1]


def test_arguments():
    hook = RecoveryHook(max_samples='5', spike='2.5')
    assert (hook.max_samples, hook.spike, RecoveryHook(spike=None).spike) == (5, 2.5, None)
    for name, value in (('spike', 1), ('spike', 'None'), ('spike', False), ('max_steps', -1)):
        with pytest.raises(ValueError, match=f'{name}={value!r}'):
            RecoveryHook(**{name: value})
