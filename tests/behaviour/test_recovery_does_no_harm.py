"""RecoveryHook leaves a healthy run alone, and takes no more from a troubled one than it must."""
import json
import threading
import time
from pathlib import Path

import pytest
import torch

from harness import STACK, Job, toy, troubles
from harness.faults import with_scaler
from harness.launched import HOOK, Launched
from harness.troubles import assert_reproduced, finish, in_force, incidents, plan, troubled
from mm_trainhooks.checkpoints import reading
from mm_trainhooks.recovery import ledger, samples

SHORT = dict(validate=False, stock_checkpoints=None)
LONG = dict(samples=200, epochs=4, save_every=15, **SHORT)


def healthy(job, **changes):
    return job.uninterrupted(hooks=[dict(type='AutoResumeHook')], drive=job.options.drive,
                             **changes).result['weights']


@pytest.fixture(autouse=True)
def classes(monkeypatch):
    for kind in (Harder, Heavier, Running, Counting, Overflowing):
        monkeypatch.setattr(toy, kind.__name__, kind, raising=False)
    monkeypatch.setattr(samples, '_PAUSES', (0, 0))
    monkeypatch.setattr(samples, '_OUTAGE_PAUSE', 0.01)


class Harder(troubles.Net):
    """From iteration 70 on, the data has a higher loss, whatever the weights are."""

    def forward(self, x, y):
        rise = 10 * (troubles.iteration() >= 70)
        return {'loss_cls': super().forward(x, y)['loss_cls'] + rise}


class Heavier(troubles.Net):
    def forward(self, x, y):
        return {'loss_cls': super().forward(x, y)['loss_cls'] + 10}


@pytest.mark.long
def test_a_rise_that_a_rollback_meets_again_is_the_datas(tmp_path):
    job = troubled(tmp_path, net='harness.toy.Harder', **LONG)
    logs = finish(job)
    assert len(logs) == 3 and 'so the data causes that rise' in logs[1]
    assert [(kind, action) for kind, _, action in incidents(job)] == [('divergence', 'accepted')]
    assert job.result['weights'] == healthy(job)
    assert_reproduced(job)


@pytest.mark.long
def test_a_loss_that_an_edit_of_the_config_raises_is_no_divergence(tmp_path):
    def drive(runner, train):
        if STACK == 'legacy':  # as its trainers do
            heavier = any(isinstance(each, Heavier) for each in runner.model.modules())
            runner.meta['config'] = f'model = dict(heavier={heavier})'
        troubles.drive(runner, train)

    job = troubled(tmp_path, drive=drive, **LONG)
    job.launch(at={70: 'SIGTERM'}, expect=75)
    assert "learns the loss's level anew" in job.launch(net='harness.toy.Heavier').log
    assert incidents(job) == []


class Normaliser:
    def __init__(self):
        self.scale, self.recent = 1.0, []


class Running(troubles.Net):
    """Running values in each kind of place that is no buffer."""

    def __init__(self):
        super().__init__()
        self.centre, self.in_place, self.late = torch.zeros(()), torch.zeros(()), None
        self.helper, self.steps, self.switch = Normaliser(), 0, 0.0

    def forward(self, x, y):
        loss = super().forward(x, y)['loss_cls']
        value, helper = loss.detach(), self.helper
        self.centre = 0.9 * self.centre + 0.1 * value
        self.in_place.data.mul_(0.9).add_(0.1 * value)
        self.late = value if self.late is None else 0.5 * (self.late + value)
        helper.scale = 0.9 * helper.scale + 0.1 * float(value)
        helper.recent.append(float(value))
        self.steps += 1
        toy.record('attributes', steps=self.steps, switch=self.switch)
        state = self.centre + self.in_place + self.late + helper.scale + sum(helper.recent)
        return {'loss_cls': loss * (1 + 0.001 * state)}


@pytest.mark.parametrize('accumulate', [1, 3])
def test_a_nan_batch_costs_one_update_though_attributes_hold_running_values(tmp_path, accumulate):
    def switch(runner):
        net, = (each for each in runner.model.modules() if isinstance(each, Running))
        net.switch = 1.0

    job = troubled(tmp_path, dict(nan=[1, 8]), net='harness.toy.Running', epochs=1, at={7: switch},
                   accumulate=accumulate, **SHORT)
    job.launch()
    assert [kind for kind, _ in in_force(job)] == ['update'] * 2
    last = job.events('attributes')[-1]
    assert (last['steps'], last['switch']) == (12 - 2 * accumulate, 1.0)
    assert_reproduced(job, env={})


class Counting(troubles.Net):
    """Its own count of steps brings on the NaN."""

    def __init__(self):
        super().__init__()
        self.calls, self.centre = 0, torch.zeros(())

    def forward(self, x, y):
        self.calls += 1
        loss = super().forward(x * float('nan') if self.calls == 5 else x, y)['loss_cls']
        self.centre = 0.9 * self.centre + 0.1 * loss.detach()
        return {'loss_cls': loss - self.centre}


def test_a_models_own_counter_goes_on_over_a_dropped_update(tmp_path):
    job = troubled(tmp_path, net='harness.toy.Counting', epochs=1, **SHORT)
    job.launch()
    assert in_force(job) == [('update', [(5, 5)])]


class Overflowing(troubles.Net):
    """One step spoils BatchNorm's statistics, and has a finite loss."""

    def forward(self, x, y):
        losses = super().forward(x, y)
        if troubles.due('overflow'):
            self.backbone[1].running_var.data[0] = float('nan')
            if troubles.planned('scaled'):
                self.head.bias.register_hook(
                    lambda gradient: gradient * float('inf') if troubles.due('overflow') else None)
        return losses


@pytest.mark.parametrize('scaled', [[], [1]], ids=['finite gradients', 'AMP overflow'])
def test_statistics_that_a_step_with_a_finite_loss_spoils_are_put_back(tmp_path, scaled):
    def drive(runner, train):
        troubles.drive(runner, (lambda: with_scaler()(runner, train)) if scaled else train)
        toy.record('finite', value=all(bool(each.isfinite().all())
                                       for each in runner.model.buffers()))

    job = Job(tmp_path, hooks=[dict(type='RecoveryHook')], net='harness.toy.Overflowing', epochs=1,
              drive=drive, env=plan(overflow=[5], scaled=scaled), **SHORT)
    log = job.launch().log
    assert log.count('not finite: ') == 1 and 'backbone.1.running_var' in log
    assert job.events('finite')[0]['value'] and incidents(job) == []


def unmount_for_a_while(runner):
    away = Path(runner.work_dir).with_name('away')
    away.touch()
    threading.Timer(2, away.unlink).start()


@pytest.mark.long
def test_one_run_gets_past_spoiled_statistics_and_an_outage_on_rank_1(tmp_path):
    job = Launched(tmp_path, net='harness.toy.Overflowing', dataset='harness.troubles.Samples',
                   drive=troubles.drive, env=plan(overflow=[3], mounted=range(0, 96, 2)), ranks=2,
                   samples=96, epochs=1, **SHORT)
    job.run(dict(at={6: unmount_for_a_while}, on_rank=1), hooks=[HOOK, 'RecoveryHook'])
    assert (job.status['state'], job.status['launches'], incidents(job)) == ('finished', 1, [])
    assert [len(job.events('step', rank)) for rank in (0, 1)] == [12, 12]
    final = reading.read(job.checkpoints[-1], {})
    assert all(each.isfinite().all() for each in final['state_dict'].values())


def test_a_short_outage_is_waited_for(tmp_path):
    def unmount(runner):
        def mount_again():
            while 'storage seems to be away' not in ''.join(
                    path.read_text() for path in tmp_path.glob('launch_*.log')):
                time.sleep(0.01)
            (tmp_path / 'away').unlink()

        (tmp_path / 'away').touch()
        threading.Thread(target=mount_again, daemon=True).start()

    job = troubled(tmp_path, dict(mounted=range(0, 48, 2)), epochs=1, **SHORT)
    job.launch(at={5: unmount})
    assert incidents(job) == [] and job.result['weights'] == healthy(job)


@pytest.mark.long
@pytest.mark.parametrize('save_every', [1, 100])
def test_a_long_outage_leaves_nothing_to_edit(tmp_path, monkeypatch, save_every):
    monkeypatch.setattr(samples, '_OUTAGE_SECONDS', 0.05)
    job = troubled(tmp_path, dict(mounted=range(0, 48, 2)), save_every=save_every, **SHORT)
    log = job.launch(at={5: lambda runner: (tmp_path / 'away').touch()}, expect=1).log
    assert 'Storage is still away' in log and 'relaunch' not in job.status and in_force(job)
    (tmp_path / 'away').unlink()
    if save_every == 1:  # the replaced samples are in a checkpoint, and use no budget
        job.launch(env=plan(corrupt=[1, 3, 5, 7, 9]))
        assert_reproduced(job, env={})
    else:
        job.launch()
        assert incidents(job) == [] and job.result['weights'] == healthy(job)


def test_a_pipeline_that_fails_for_a_whole_class_ends_the_run(tmp_path):
    job = troubled(tmp_path, dict(corrupt=range(0, 48, 3)), **SHORT)
    job.launch(expect=1)
    assert job.status['relaunch'] is False
    assert 'failed in Decode with OSError: image file is truncated' in job.status['reason']


def test_a_run_that_starts_from_nothing_forgets_its_own_incidents_alone(tmp_path):
    job = troubled(tmp_path, dict(corrupt=[7], raises=[4]), epochs=1, **SHORT)
    finish(job)
    path = job.work_dir / ledger.NAME
    earlier, by_hand = path.read_bytes(), dict(kind='step', iterations=[9], action='passed over')
    for checkpoint in job.work_dir.glob('*.pth'):
        checkpoint.unlink()
    path.write_text(json.dumps({'incidents': [*json.loads(earlier)['incidents'], by_hand]}))
    assert 'because this one starts from nothing' in job.launch(env={}).log
    assert [each.stored() for each in ledger.read(job.work_dir)] == [by_hand]
    assert 7 in {index for step in job.steps[-12:] for index in step['indices']}
    assert '"step"' in (job.work_dir / ledger.PREVIOUS_NAME).read_text()


def test_a_copied_ledger_is_followed_over_a_stop(tmp_path):
    job = troubled(tmp_path / 'first', dict(corrupt=[7], nan=[30]), **SHORT)
    job.launch()
    copy = troubled(tmp_path / 'second', **SHORT)
    copy.work_dir.mkdir()
    (copy.work_dir / ledger.NAME).write_bytes((job.work_dir / ledger.NAME).read_bytes())
    copy.launch(at={3: 'SIGTERM'}, expect=75)
    copy.launch()
    assert copy.result == job.result


def test_a_persons_samples_match_or_are_named(tmp_path):
    job = troubled(tmp_path, epochs=1, **SHORT)
    job.work_dir.mkdir()

    def launch(*entries, expect=0):
        (job.work_dir / ledger.NAME).write_text(json.dumps({'incidents': [
            dict(kind='sample', **entry) for entry in entries]}))
        return job.launch(expect=expect).log

    assert 'has 7000; give the sample\'s number in the dataset, from 0 to 47' in launch(
        dict(iterations='1-12', samples=[7000]), expect=1)
    absent = job.uninterrupted(drive=job.options.drive).steps[5]['indices'][0]
    log = launch(dict(iterations='1-12', samples=['0007']), dict(iterations=2, samples=absent),
                 dict(iterations=3, samples=1, rank=4), dict(iterations=99, samples=1))
    assert 7 not in {index for step in job.steps for index in step['indices']}
    assert f'had sample {absent}, so it was not replaced' in log and 'had sample 7' not in log
    assert 'the run has no rank 4' in log and 'the run has only 12 iterations' in log
