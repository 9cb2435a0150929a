"""The ledger's file, the loss watch, what pruning keeps, and who is to blame for an error."""
import json
import math
import random

import pytest

from mm_trainhooks.checkpoints.rewind import Rewind
from mm_trainhooks.hooks import RecoveryHook
from mm_trainhooks.recovery import blame, ledger
from mm_trainhooks.recovery.ledger import Incident, Ledger, LedgerError
from mm_trainhooks.recovery.loss_watch import LossWatch, Update


def write(folder, *entries):
    (folder / ledger.NAME).write_text(json.dumps({'format': 1, 'incidents': entries}))


def test_format_1_opens_and_is_written_as_it_was(tmp_path):
    entries = [
        dict(kind='sample', iterations=[17, 53], rank=0, samples=[{'idx': 7}], source='Load',
             files=['données/\udcff 7.jpg'], error='OSError: "x"\n', action='replaced'),
        dict(kind='divergence', iterations=['90-120'], action='undone', comment='by hand')]
    write(tmp_path, *entries)
    with Ledger(tmp_path, [], pytest.fail).editing() as incidents:
        incidents.append(Incident('step', [(5, 5)]))
    assert json.loads((tmp_path / ledger.NAME).read_bytes()) == {
        'format': 1, 'incidents': [*entries, dict(kind='step', iterations=[5],
                                                  action='passed over')]}


@pytest.mark.parametrize('entry, words', [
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
        if rise and not watch.explain(rise):
            return rise
        if rise:
            watch.accept(rise)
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


@pytest.mark.parametrize('message, machine', [
    ('CUDA out of memory. Tried to allocate 2.00 GiB', False),
    ('CUDA error: out of memory', False), ('CUDA error: device-side assert triggered', False),
    ('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`', False),
    ('The size of tensor a (3) must match the size of tensor b (4)', False),
    ('CUDA error: unspecified launch failure', True), ('NCCL communicator was aborted', True),
    ('DataLoader worker (pid 7) is killed by signal: Killed.', True)])
def test_what_is_the_fault_of_the_machine(message, machine):
    assert blame.is_machine_fault(RuntimeError(message)) == machine


def test_arguments():
    hook = RecoveryHook(max_samples='5', spike='2.5')
    assert (hook.max_samples, hook.spike, RecoveryHook(spike=None).spike) == (5, 2.5, None)
    for name, value in (('spike', 1), ('spike', 'None'), ('spike', False), ('max_steps', -1)):
        with pytest.raises(ValueError, match=f'{name}={value!r}'):
            RecoveryHook(**{name: value})
