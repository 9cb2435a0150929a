"""What keeps failing at one place is left out. Any other failure costs no data."""
import os
import re
import signal

import pytest
import torch

from harness import toy, troubles
from harness.launched import HOOK, Launched
from harness.troubles import assert_reproduced, finish, in_force, plan, relaunch, troubled
from mm_trainhooks.recovery import ledger
from mm_trainhooks.stopping import clusters

SHORT = dict(epochs=1, validate=False, stock_checkpoints=None)
WATCHDOG = 'HangWatchdogHook(timeout=2)'


def assert_nothing_lost(job):
    healthy = job.uninterrupted(hooks=[dict(type='AutoResumeHook')], drive=job.options.drive)
    assert in_force(job) == [] and job.result['weights'] == healthy.result['weights']


def run(folder, faults, *hooks, **options):
    """One `mm-trainhooks run`, and then one launch with a copy of its ledger and no fault."""
    job = Launched(folder, net='harness.troubles.Net', dataset='harness.troubles.Samples',
                   drive=troubles.drive, env=plan(**faults), **{**SHORT, **options})
    said = job.run(hooks=[HOOK, 'RecoveryHook', *hooks])
    assert_reproduced(job, hooks=[dict(type='RecoveryHook')], env={})
    return job, said


@pytest.mark.long
@pytest.mark.parametrize('ranks', [1, 2])
def test_one_run_gets_past_an_error_a_crash_and_a_kill(tmp_path, ranks):
    job, _ = run(tmp_path, dict(empty_cloud=[4], aborts=[9], killed=[14]), ranks=ranks,
                 samples=64 * ranks)
    error, crash, kill = ledger.read(job.work_dir)
    assert [(each.first, each.rank) for each in (error, crash, kill)] == [
        (iteration, ranks - 1) for iteration in (4, 9, 14)]
    assert 'invalid configuration' in error.error and 'without a word' in kill.error
    assert re.match(r'the process crashed: Aborted, in forward \(.*troubles.py', crash.error)
    assert not list(job.work_dir.glob('.mm_trainhooks.trail*'))


@pytest.mark.slow
@pytest.mark.parametrize('ranks', [1, 2])
def test_one_run_gets_past_a_step_that_spins_and_a_sample_that_never_returns(tmp_path, ranks):
    job, _ = run(tmp_path, dict(spins=[4], endless=[index_in(tmp_path, 9, ranks)]), WATCHDOG,
                 ranks=ranks, samples=48 * ranks, workers=1)
    assert in_force(job) == [('step', [(4, 4)]), ('sample', [(9, 9)])]
    assert all('no progress for' in each.error for each in ledger.read(job.work_dir))


def index_in(folder, iteration, ranks=1):
    """A sample of the last rank's batch."""
    job = troubled(folder, ranks=ranks, samples=48 * ranks, **SHORT).uninterrupted(
        drive=troubles.drive)
    return job.events('step', ranks - 1)[iteration - 1]['indices'][2]


@pytest.mark.long
@pytest.mark.parametrize('options', [dict(workers=0), dict(workers=2, ranks=2, samples=96)],
                         ids=str)
def test_one_run_gets_past_a_sample_that_kills_what_loads_it(tmp_path, options):
    index = index_in(tmp_path, 9, options.get('ranks', 1))
    job, _ = run(tmp_path, dict(deadly=[index]), epochs=3, **options)
    once, for_good = ledger.read(job.work_dir)
    assert (once.iterations, once.samples, once.fatal) == ([(9, 9)], [index], True)
    assert (for_good.last, for_good.files) == (36, [f'images/{index:04d}.jpg'])
    assert_reproduced(job, hooks=[dict(type='RecoveryHook')], name='with the fault')


def test_the_status_names_the_sample_that_killed_a_worker(tmp_path):
    index = index_in(tmp_path, 9)
    job = troubled(tmp_path, dict(deadly=[index]), hooks=[dict(type='AutoResumeHook')], workers=2,
                   **SHORT)
    job.launch(expect=1)
    assert job.status['reason'].endswith(f'was loading sample {index} for iteration 9)')


def test_a_hook_that_crashes_sits_that_step_out(tmp_path):
    job = troubled(tmp_path, at={4: lambda runner: os.kill(os.getpid(), signal.SIGSEGV)}, **SHORT)
    finish(job)
    incident, = ledger.read(job.work_dir)
    assert (incident.first, incident.source) == (4, 'Recorder')


def test_a_model_that_calls_exit_has_failed_too(tmp_path):
    job = troubled(tmp_path, dict(exits=[4]), **SHORT)
    finish(job)
    assert in_force(job) == [('step', [(4, 4)])]


@pytest.mark.long
def test_giving_up_on_one_rank_is_no_evidence_against_the_step(tmp_path):
    job = troubled(tmp_path, dict(corrupt=[index_in(tmp_path, 4, 2)]), dict(max_samples=0),
                   ranks=2, samples=96, **SHORT)
    for _ in range(3):
        job.launch(expect=1)
    job.launch(env={})
    assert_nothing_lost(job)


def test_a_requeue_gets_past_an_error(tmp_path):
    class Queue(clusters.Cluster):
        name = 'the queue'
        detect = classmethod(lambda cls: cls())

        def requeue(self, checkpoint):
            toy.record('requeue')

    job = troubled(tmp_path, dict(empty_cloud=[4]), before=lambda: clusters.register(Queue),
                   ranks=2, samples=96, **SHORT)
    assert len(finish(job)) == 3 and len(job.events('requeue', rank=1)) == 2
    assert in_force(job) == [('step', [(4, 4)])]


@pytest.mark.parametrize('launches', [
    [dict(device=[4])], [dict(raises=[4]), dict(raises=[8]), dict(aborts=[9])],
    [dict(killed=[4])] * 2, [dict(killed=[4]), dict(raises=[4])], [dict(preempted=[4])] * 4,
    [dict(device=range(4, 13)), *[dict(device=range(1, 13))] * 3]],
    ids=['once', 'each elsewhere', 'two kills', 'a kill and an error', 'preemptions', 'a bad GPU'])
def test_what_does_not_recur_skips_nothing(tmp_path, launches):
    job = troubled(tmp_path, **SHORT)
    for faults in launches:
        assert job.launch(env=plan(**faults), expect=None).codes != [0]
    job.launch()
    assert_nothing_lost(job)


def test_a_rank_that_is_killed_twice_at_one_step_skips_nothing(tmp_path):
    job = troubled(tmp_path, ranks=2, samples=96, **SHORT)
    for _ in range(2):
        job.launch(env=plan(killed=[4]), expect=[1, -signal.SIGKILL])
        assert job.status['state'] == 'failed' and 'relaunch' not in job.status
    job.launch()
    assert_nothing_lost(job)


@pytest.mark.long
def test_a_machine_that_stays_broken_ends_the_run_and_costs_no_data(tmp_path):
    job = troubled(tmp_path, **SHORT)
    job.launch(at={3: 'SIGTERM'}, expect=75)
    relaunch(job, env=plan(device=range(1, 13)))
    assert 'Most likely the machine is at fault' in job.status['reason']
    job.launch()
    assert_nothing_lost(job)


def test_a_last_batch_of_one_gets_the_advice_to_drop_it(tmp_path):
    job = troubled(tmp_path, samples=17, epochs=2, validate=False, stock_checkpoints=None,
                   save_every=100)
    assert 'set drop_last=True' in job.launch(hooks=[dict(type='AutoResumeHook')], expect=1).log
    job.launch(expect=75)
    assert 'only 1 of 4 samples' in job.status['reason']
    finish(job)
    assert in_force(job) == [('step', [(5, 5)]), ('step', [(10, 10)])]


def test_batches_that_run_out_of_memory_are_named_with_what_they_share(tmp_path):
    def drive(runner, train):
        def add_points(runner, **_):
            step = runner.call_hook.__self__.step
            large = step.position.iter + 1 in troubles.planned('out_of_memory')
            step.batch['points'] = [torch.zeros(300 if large else 100, 4)] * 4

        hook, = (hook for hook in runner.hooks if isinstance(hook, toy.Counter))
        hook.before_train_iter = add_points
        troubles.drive(runner, train)

    job = troubled(tmp_path, dict(out_of_memory=[4, 9]), dict(max_steps=1), drive=drive, **SHORT)
    relaunch(job)
    assert ('Batches run out of memory now and then, at iterations 4, 9: points is 3 times its '
            'usual size') in job.status['reason']
