"""RecoveryHook gets past each kind of failure, and its ledger reproduces the result."""
import json
import os
import random
import signal
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from harness import STACK, Job, toy, troubles
from harness.faults import with_scaler
from harness.jobs import wait_for
from harness.troubles import assert_reproduced, finish, incidents, plan, relaunch, troubled
from mm_trainhooks.cli import main
from mm_trainhooks.recovery import ledger, samples
from mm_trainhooks.stopping import clusters

# Long enough for a loss to have a level, and to stay above it.
LONG = dict(samples=200, epochs=3, validate=False, stock_checkpoints=None, save_every=15)


def weights(job):
    return job.result['weights']


def without_the_hook(job):
    return job.uninterrupted(hooks=[dict(type='AutoResumeHook')], drive=job.options.drive)


@pytest.mark.long
def test_a_healthy_run_is_unchanged_and_the_hook_alone_resumes_it(tmp_path, loop):
    job = Job(tmp_path, hooks=[dict(type='RecoveryHook')], loop=loop, accumulate=2, ema=True)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[dict(type='AutoResumeHook')])
    assert not (job.work_dir / ledger.NAME).exists()


def test_the_overflows_of_a_loss_scaler_are_no_incidents(tmp_path):
    job = Job(tmp_path, hooks=[dict(type='RecoveryHook')], net='harness.faults.HalfPrecision',
              drive=with_scaler(), epochs=1)
    job.launch()
    assert job.events('scale')[0]['value'] < 2.0**21 and incidents(job) == []


@pytest.mark.long
def test_no_more_reads_or_collectives_than_with_grad_checker(tmp_path):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: (
            calls.update([name]), original(*args, **kwargs))[1])

    def start(runner):
        for name in ('item', 'tolist', 'cpu', 'numpy', '__float__', '__int__', '__bool__'):
            count(torch.Tensor, name)
        for name in ('all_reduce', 'broadcast', 'broadcast_object_list', 'gather_object',
                     'all_gather', 'barrier'):
            count(dist, name)

    def counted(*hooks):
        job = Job(tmp_path / hooks[-1], hooks=[dict(type=name) for name in hooks], ranks=2,
                  samples=192, epochs=1, accumulate=2, validate=False)
        # From 7 on: RecoveryHook saves early, and the resume check records the steps after a save.
        job.launch(at={7: start, 23: lambda runner: toy.record('calls', **calls)})
        return job.events('calls', rank=1)[0]

    theirs = counted('AutoResumeHook', 'GradChecker')
    assert counted('RecoveryHook') == theirs and theirs['all_reduce'] >= 8


@pytest.mark.long
@pytest.mark.parametrize('options', [
    {}, dict(workers=2, loop='iter'), dict(workers=1, others=[dict(type='PrefetchHook')])], ids=str)
def test_a_corrupt_sample_is_replaced_and_named_once(tmp_path, options):
    job = troubled(tmp_path, dict(corrupt=[7]), **options)
    log = job.launch().log
    assert log.count('puts another sample in the place of 7 (images/0007.jpg), which raised in '
                     'Decode at iteration') == 1
    (incident,) = ledger.read(job.work_dir)
    assert (incident.samples, len(incident.iterations), incident.rank) == ([7], 3, 0)
    assert job.iterations == list(range(36))
    assert all(len(step['indices']) == 4 and 7 not in step['indices'] for step in job.steps)
    assert_reproduced(job, env={})  # though the file has since been mended


@pytest.mark.long
def test_dict_indices_in_batches_of_one_from_the_first_sample_to_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, 'DictIndices', troubles.DictIndices, raising=False)
    job = troubled(tmp_path, dict(corrupt=[0, 1, 11]), sampler='DictIndices', samples=12,
                   batch_size=1, epochs=1, validate=False,
                   before=lambda: setattr(toy.nn, 'BatchNorm1d', toy.nn.LayerNorm))
    job.launch(at={11: 'SIGTERM'}, expect=75)
    assert 'images/0011.jpg' in job.launch().log
    assert [step['indices'][0] for step in job.steps] == [2, 2, *range(2, 11), 10]
    assert_reproduced(job, env={})


def test_a_corrupt_file_that_other_samples_draw_counts_once(tmp_path):
    job = troubled(tmp_path, dict(corrupt=[7]), dict(max_samples=2), samples=16, epochs=10,
                   dataset='harness.troubles.Mosaics', validate=False, stock_checkpoints=None,
                   before=lambda: setattr(samples, '_PAUSES', (0, 0)))
    assert job.launch().log.count('puts another sample in the place of') == 1
    entries = ledger.read(job.work_dir)
    assert len(entries) > 4 and all(bool(each.drawn) != (each.samples == [7]) for each in entries)
    assert_reproduced(job, env={})


@pytest.mark.long
def test_a_sample_that_loads_at_the_second_try_changes_nothing(tmp_path):
    job = troubled(tmp_path, dict(flaky=[7]), workers=1)
    assert 'loaded at a second try, on rank 0. The first: OSError: Stale' in job.launch().log
    assert incidents(job) == []
    assert weights(job) == weights(without_the_hook(job))


@pytest.mark.long
def test_lost_storage_spends_no_budget(tmp_path):
    job = troubled(tmp_path)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    assert 'the storage is gone' in job.launch(env=plan(corrupt=range(48)), expect=1).log
    assert incidents(job) == [] and 'relaunch' not in job.status
    job.launch()
    assert weights(job) == weights(without_the_hook(job))


@pytest.mark.long
@pytest.mark.parametrize('options', [{}, dict(ranks=2, accumulate=3, loop='iter')], ids=str)
def test_an_update_that_is_not_finite_is_dropped(tmp_path, options):
    job = troubled(tmp_path, dict(nan=[5]), others=[dict(type='GradChecker')], **options)
    assert 'RecoveryHook drops this update. The loss is not finite' in job.launch().log
    (incident,) = ledger.read(job.work_dir)
    rank = job.options.ranks - 1
    assert (incident.kind, incident.first, incident.rank) == ('update', 6 if rank else 5, rank)
    assert incident.samples == job.events('step', rank)[4]['indices']
    assert_reproduced(job, env={})


@pytest.mark.long
@pytest.mark.parametrize('options', [
    {}, dict(loop='iter', accumulate=2, seed=None), dict(ranks=3, accumulate=2)], ids=str)
def test_a_step_that_raises_again_is_passed_over(tmp_path, options):
    ranks = options.get('ranks', 1)
    job = troubled(tmp_path, dict(raises=[7], out_of_memory=[12]), epochs=2, save_every=5,
                   samples=48 * ranks, **options)
    launch = job.launch(expect=[1] * (ranks - 1) + [75])
    assert 'Run the same command to go on' in launch.log and 'Traceback' in launch.log
    assert (job.status['state'], job.status['relaunch']) == ('suspended', True)
    assert 'at iteration 7' in job.status['reason'] and 'ValueError: mat' in job.status['reason']
    assert incidents(job) == []
    finish(job)
    assert incidents(job) == [('step', [(7, 7)], 'passed over'),
                              ('step', [(12, 12)], 'passed over')]
    assert {each.rank for each in ledger.read(job.work_dir)} == {ranks - 1}
    if job.options.seed is None:
        return
    steps, clean = assert_reproduced(job, env={}).steps, without_the_hook(job).steps
    assert [step['iter'] + 1 for before, step in zip(steps, steps[1:])
            if step['weights'] == before['weights']] == [7, 12]
    for field in ('iter', 'lr', 'momentum', 'indices'):
        assert [step[field] for step in steps] == [step[field] for step in clean]


@pytest.mark.long
def test_a_batch_that_cannot_be_collated_is_a_step_and_so_is_a_hook_that_needs_it(tmp_path):
    job = troubled(tmp_path, dict(misshapen=[7]), epochs=1)
    finish(job)
    collating, recording = ledger.read(job.work_dir)
    assert 'cannot be collated' in collating.error and 7 in collating.samples
    assert (recording.source, recording.iterations) == ('Recorder', collating.iterations)
    assert_reproduced(job)


@pytest.mark.long
def test_a_divergence_goes_back_past_keep_and_gets_a_wider_window_if_it_recurs(tmp_path):
    job = troubled(tmp_path, dict(ruin=[60, 70]), **{**LONG, 'stock_checkpoints': 25})
    assert len(finish(job)) == 3
    narrow, wide = ledger.read(job.work_dir)
    assert wide.first <= narrow.first <= 60 < narrow.last < 70 < wide.last - 10
    assert max(step['loss'] for step in job.steps[-20:]) < 5
    assert len(job.checkpoints) <= 5
    assert_reproduced(job)


def test_a_loss_term_that_switches_on_is_no_divergence(tmp_path):
    job = troubled(tmp_path, dict(late=[60]), **LONG)
    job.launch(at={80: 'SIGTERM'}, expect=75)
    assert 'taken for its new level, because loss_late switched on' in job.launch().log
    assert incidents(job) == []


@pytest.mark.long
@pytest.mark.parametrize('faults', [dict(raises=range(20, 25)), dict(nan=range(14, 26))], ids=str)
def test_steps_that_keep_failing_lead_to_a_rollback(tmp_path, faults):
    job = troubled(tmp_path, faults)
    finish(job)
    *earlier, (kind, _, action) = incidents(job)
    assert (kind, action) == ('divergence', 'rolled back')
    assert {action for _, _, action in earlier} == {'undone'}
    assert_reproduced(job)


@pytest.mark.long
@pytest.mark.parametrize('nan, recovery', [([3, 6, *range(20, 25)], dict(max_steps=5)),
                                           (range(33, 37), {})], ids=['budget', 'run'])
def test_updates_that_fail_in_a_row_lead_to_a_rollback_before_the_end_of(tmp_path, nan, recovery):
    job = troubled(tmp_path, dict(nan=nan), recovery)
    finish(job)
    assert incidents(job)[-1][::2] == ('divergence', 'rolled back')


@pytest.mark.long
def test_a_rollback_leaves_a_persons_entries_in_force(tmp_path):
    job = troubled(tmp_path, dict(raises=range(20, 23)))
    job.work_dir.mkdir()
    (job.work_dir / ledger.NAME).write_text(json.dumps({'incidents': [
        dict(kind='step', iterations='17-18', error='bad labels'), dict(kind='step', iterations=19),
        dict(kind='step', iterations=33, error='bad labels')]}))
    finish(job)
    assert [action for _, _, action in incidents(job)] == [
        *['passed over'] * 3, 'undone', 'undone', 'rolled back']


@pytest.mark.long
def test_a_hook_that_always_raises_is_blamed_and_spoils_no_later_run(tmp_path):
    job = troubled(tmp_path, epochs=1)
    relaunch(job, at=dict.fromkeys(range(1, 13), lambda runner: runner.modle))
    assert 'Most likely Recorder has a mistake' in job.status['reason']
    job.launch()
    assert weights(job) == weights(without_the_hook(job))


def test_entries_that_could_match_nothing_are_named(tmp_path):
    job = troubled(tmp_path, epochs=1)
    job.work_dir.mkdir()

    def launch(*entries, expect=0):
        (job.work_dir / ledger.NAME).write_text(json.dumps({'incidents': entries}))
        return job.launch(expect=expect).log

    assert 'incident 1: "samples" has "7.jpg"; give the' in launch(
        dict(kind='sample', iterations='1-12', samples='7.jpg'), expect=1)
    log = launch(dict(kind='sample', iterations='1-12', samples='7, 8'),
                 dict(kind='update', iterations=3, source='SGD'),
                 dict(kind='metric', iterations=12, source='CocoMetric'))
    assert not {7, 8} & {index for step in job.steps for index in step['indices']}
    assert 'drops this update' in log and 'CocoMetric: no score", but this validation has' in log


@pytest.mark.long
@pytest.mark.parametrize('options', [dict(plateau=True), dict(ranks=2, loop='iter')], ids=str)
def test_a_metric_that_raises_costs_only_its_score(tmp_path, options):
    def tolerate_no_score():
        if STACK == 'engine':
            from harness.engine_job import Recorder

            record = Recorder.after_val_epoch
            Recorder.after_val_epoch = lambda self, runner, metrics: metrics and record(
                self, runner, metrics)

    job = troubled(tmp_path, dict(metric=[24]), before=tolerate_no_score, **options)
    log = job.launch().log
    assert 'so there is no such score.\nTraceback' in log and 'no box was predicted' in log
    assert incidents(job) == [('metric', [(24, 24)], 'no score')]
    assert [each['iter'] for each in job.events('validation')] == [12, 36]
    assert_reproduced(job, env={})


@pytest.mark.parametrize('faults, recovery, words', [
    (dict(corrupt=[7, 8, 9]), dict(max_samples=2), 'max_samples=2 is used up. Most likely the dat'),
    (dict(nan=[3, 6]), dict(max_steps=1), 'max_steps=1 is used up. Most likely the learning rate'),
    (dict(raises=[3, 6]), dict(max_steps=1), 'step at iteration 3: passed over'),
    (dict(metric=[12]), dict(max_steps=0), "Most likely the metric's config"),
    (dict(nan=range(14, 26)), dict(max_rollbacks=0), 'max_rollbacks=0 is used up'),
    (dict(nan=range(1, 37)), {}, 'not one update has succeeded'),
    (dict(out_of_memory=range(1, 37)), {}, 'not one update has succeeded')])
def test_past_its_budget_the_run_fails_and_is_not_requeued(tmp_path, faults, recovery, words):
    class Queue(clusters.Cluster):
        name = 'the queue'
        detect = classmethod(lambda cls: cls())

        def requeue(self, checkpoint):
            toy.record('requeue')

    job = troubled(tmp_path, faults, recovery, before=lambda: clusters.register(Queue))
    launches = [job.launch(expect=None)]
    while launches[-1].codes == [0]:
        assert job.status['requeued'] and len(launches) < 7
        launches.append(job.launch(expect=None))
    assert launches[-1].codes == [1] and words in launches[-1].log
    assert len(job.events('requeue')) == len(launches) - 1
    assert (job.status['state'], job.status['relaunch']) == ('failed', False)
    assert words in job.status['reason']
    assert incidents(job)[-1][2] == 'stopped'
    if 'out_of_memory' in faults:  # a mended config trains every step
        job.launch(env={})
        assert weights(job) == weights(without_the_hook(job))


@pytest.mark.parametrize('env, words', [
    (dict(MM_TRAINHOOKS_RUN='1'), '`mm-trainhooks run` starts the next'),
    (dict(TORCHELASTIC_MAX_RESTARTS='3', TORCHELASTIC_RESTART_COUNT='2'), 'torchrun starts the'),
    (dict(TORCHELASTIC_MAX_RESTARTS='3', TORCHELASTIC_RESTART_COUNT='3'), 'Run the same command')])
def test_the_log_says_who_starts_the_next_launch(tmp_path, env, words):
    assert words in troubled(tmp_path).launch(env={**env, **plan(raises=[2])}, expect=75).log


@pytest.mark.long
def test_a_person_edits_the_ledger(tmp_path, capsys):
    job = troubled(tmp_path, others=[dict(type='IterationTimer')])
    job.launch(at={30: 'SIGTERM'}, expect=75)
    path = job.work_dir / ledger.NAME

    def write(*entries):
        path.write_text(json.dumps({'format': 1, 'incidents': entries}))

    write(dict(kind='step', iterations=[20]), dict(kind='stpe', iterations=[21]))
    assert 'incident 2, {"kind": "stpe"' in job.launch(expect=1).log
    write(dict(kind='step', iterations=1))
    assert 'Every checkpoint has trained an iteration' in job.launch(expect=1).log
    write(dict(kind=' Step', iterations='20 - 22', error='<script>'))
    job.launch()
    assert_reproduced(job)

    assert main(['status', str(job.work_dir)]) == 0
    assert 'incidents:   1 step (passed over)' in capsys.readouterr().out
    assert main(['report', str(job.work_dir)]) == 0
    assert '<title>step at iterations 20-22: passed over (&lt;script&gt;)</title></rect>' in (
        job.work_dir / 'report.html').read_text()


@pytest.mark.parametrize('faults', [dict(raises=[7]), dict(corrupt=[7]), dict(metric=[12])])
def test_without_the_hook_a_failure_that_recurs_points_to_it(tmp_path, faults):
    job = troubled(tmp_path, faults, hooks=[dict(type='AutoResumeHook')])
    assert 'RecoveryHook' not in job.launch(expect=1).log.replace('mm_trainhooks/', '')
    log = job.launch(expect=1).log
    assert 'failed in the same way' in log and "type='mm_trainhooks.RecoveryHook'" in log


def test_an_error_without_a_text_is_also_seen_to_recur(tmp_path):
    def fail(runner):
        raise AssertionError

    job = troubled(tmp_path, hooks=[dict(type='AutoResumeHook')], at={7: fail})
    assert 'failed in the same way' not in job.launch(expect=1).log
    assert 'failed in the same way' in job.launch(expect=1).log


@pytest.mark.long
def test_a_short_soak_of_faults_and_kills(tmp_path):
    faults = dict(corrupt=range(7, 400, 60), nan=[20], raises=[31], metric=[50], ruin=[75])
    job = troubled(tmp_path, faults, ranks=2, samples=400, epochs=3, save_every=10, ema=True,
                   stock_checkpoints=None)
    draw = random.Random(0)
    for _ in range(3):
        goal, launch = len(job.steps) + draw.randrange(1, 40), job.start()
        wait_for(lambda goal=goal, launch=launch: len(job.steps) >= goal
                 or not launch.survivors())
        time.sleep(draw.uniform(0, 0.01))
        os.kill(draw.choice(launch.pids), signal.SIGKILL)
        launch.wait(None)
    finish(job)
    assert {kind for kind, _, _ in incidents(job)} == set(ledger.ACTIONS)
    assert [spans for kind, spans, _ in incidents(job) if kind == 'step'] == [[(31, 31)]]
    logs = ''.join(path.read_text() for path in job.folder.glob('launch_*.log'))
    assert 'on rank 1: OSError: image file is truncated' in logs
    assert_reproduced(job)
