"""A step that is trained twice is compared."""
import json
import re

import pytest

from harness import STACK, Job, on_gpu, toy
from harness.hidden import kill_once_saved
from mm_trainhooks.stopping import clusters

SHORT = dict(epochs=1, validate=False, stock_checkpoints=None)


def resume_hook(**arguments):
    return dict(type='AutoResumeHook', **arguments)


def verdict_after(job, **changes):
    log = job.launch(**changes).log
    said = re.findall(r'Resume check: (\w+)', log)
    assert said == [job.status['resume_check']] * bool(job.status['resume_check']), log
    assert 'could not record' not in log
    return job.status['resume_check'], log


@pytest.mark.parametrize('net, verdict, words', [
    ('toy.Net', 'identical', 'Iterations 6 to 7 had the same samples'),
    ('hidden.CountsInAClosure', 'differs', 'first in iteration 6 on rank 0: the norm layers got'),
    ('hidden.Jitters', 'close', 'Iterations 6 to 7'),
    ('hidden.JittersAndCounts', 'differs', 'loss_cls was'),
    ('hidden.JittersAndScalesGradients', 'differs', 'updated in another way')])
@pytest.mark.parametrize('stop', ['kill', 'overlap'])
def test_the_verdict(tmp_path, stop, net, verdict, words):
    job = Job(tmp_path, net=f'harness.{net}', dataset='harness.hidden.Timed', **SHORT,
              hooks=[resume_hook(save_every=5) if stop == 'kill' else resume_hook(overlap=2)])
    if stop == 'kill':
        job.launch(at={8: kill_once_saved(job, 5)}, expect=-9)
    else:
        job.launch(at={5: 'SIGTERM'}, expect=75)
        assert (job.status['state'], job.status['iter']) == ('suspended', 5)
        assert (job.iterations, len(job.checkpoints)) == (list(range(7)), 1)
    found, log = verdict_after(job)
    assert found == verdict and words in log


def test_a_second_kill_is_compared_with_the_first_launch(tmp_path):
    job = Job(tmp_path, net='harness.hidden.CountsInAClosure', **SHORT,
              hooks=[resume_hook(save_every=5)])
    job.launch(at={9: kill_once_saved(job, 5)}, expect=-9)
    assert 'Resume check: differs' in job.launch(at={9: 'SIGKILL'}, expect=-9).log
    assert verdict_after(job)[0] == 'differs'


def test_validations_accumulation_workers_and_prefetch_are_identical(tmp_path, loop):
    job = Job(tmp_path, loop=loop, accumulate=4, ema=True, stock_checkpoints=None,
              hooks=[resume_hook(overlap=2)])
    job.launch(at={18: kill_once_saved(job, 12)}, expect=-9)
    log = job.launch(at={19: 'SIGTERM'}, expect=75, workers=1,
                     hooks=[resume_hook(overlap=9), dict(type='PrefetchHook')]).log
    assert STACK == 'legacy' or 'with the validation that was due' in log
    assert 'Resume check: identical. Iterations 13 to 16 ' in log  # up to the first update
    assert re.search('The overlap ends after 4 of 9 iterations, because (the epoch|a valid)', log)
    assert (job.status['iter'], job.status['resume_check']) == (20, 'identical')
    assert verdict_after(job)[0] == 'identical'
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_resume_from_a_stock_checkpoint_is_checked(tmp_path):
    job = Job(tmp_path, **{**SHORT, 'stock_checkpoints': 5})
    job.launch(at={9: 'SIGKILL'}, expect=-9)
    assert verdict_after(job)[0] == 'identical'


def test_the_rank_is_named_and_another_number_of_ranks_gives_no_verdict(tmp_path):
    job = Job(tmp_path, ranks=2, samples=96, net='harness.hidden.CountsOnRank1', **SHORT,
              hooks=[resume_hook(overlap=1)])
    job.launch(at={3: 'SIGTERM'}, on_rank=1, expect=75)
    verdict, log = verdict_after(job, at={7: 'SIGTERM'}, expect=75)
    assert verdict == 'differs' and 'first in iteration 5 on rank 1' in log
    verdict, log = verdict_after(job, ranks=1)
    assert verdict is None and 'no verdict, because this has changed: number of ranks 2 -> 1' in log


def test_what_gives_no_verdict_says_so(tmp_path):
    job = Job(tmp_path, hooks=[resume_hook(overlap=1)], **SHORT)
    job.launch(at={2: 'SIGTERM'}, expect=75)
    for stop, hook, reason in ((4, resume_hook(), 'the config was edited: '),
                               (6, resume_hook(), 'no iteration after this checkpoint was'),
                               (8, resume_hook(exact=False, overlap=2), 'AutoResumeHook has ex')):
        verdict, log = verdict_after(job, lr=0.01, hooks=[hook], at={stop: 'SIGTERM'}, expect=75)
        assert verdict is None and f'gives no verdict, because {reason}' in log
    assert job.iterations[-1] == 7  # without seeds, an overlap would show nothing


@pytest.mark.parametrize('kind', ['step', 'update', 'sample'])
def test_the_comparison_ends_where_recovery_changes_a_step(tmp_path, kind):
    job = Job(tmp_path, hooks=[resume_hook(overlap=3), dict(type='RecoveryHook')], **SHORT)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    samples = job.steps[6]['indices'][:kind == 'sample']
    (job.work_dir / 'recovery.json').write_text(json.dumps(
        {'format': 2, 'incidents': [dict(kind=kind, iterations=[7], samples=samples)]}))
    verdict, log = verdict_after(job)
    assert verdict == 'identical' and 'Iteration 6 had' in log


def test_training_goes_on_if_the_record_cannot_be_written(tmp_path):
    job = Job(tmp_path, hooks=[resume_hook(save_every=2)], **SHORT)
    job.work_dir.mkdir()
    (job.work_dir / 'resume_check').touch()
    assert job.launch().log.count('could not record an iteration') == 1
    assert job.status['state'] == 'finished'


@pytest.mark.parametrize('signal, code', [('SIGTERM', 75), ('SIGINT', 130)])
def test_an_overlap_is_left_out_when_there_is_no_time(tmp_path, signal, code):
    job = Job(tmp_path, hooks=[resume_hook(overlap=2)], **SHORT)

    def no_grace():
        from mm_trainhooks.stopping import overlap
        overlap._SECONDS_AFTER_A_SIGNAL = 0

    assert 'no time for more' in job.launch(at={5: signal}, before=no_grace, expect=code).log
    assert len(job.steps) == 5


@pytest.mark.parametrize('ranks', [1, 2])
def test_an_error_in_an_overlap_still_suspends_and_requeues(tmp_path, ranks):
    class Queue(clusters.Cluster):
        name = 'the queue'
        detect = classmethod(lambda cls: cls())

        def requeue(self, checkpoint):
            with open(tmp_path / 'requeues', 'a') as file:
                file.write('once')

    def fail(_):
        raise ConnectionError('the signal has ended the cache server too')

    job = Job(tmp_path, ranks=ranks, samples=96, hooks=[resume_hook(overlap=4)], **SHORT)
    launch = job.launch(at={3: 'SIGTERM', 6: fail}, on_rank=ranks - 1, expect=None,
                        before=lambda: clusters.register(Queue))
    assert launch.codes[-1] == 0 and set(launch.codes) <= {0, 75}, launch.log
    assert 'the cache server' in launch.log and (tmp_path / 'requeues').read_text() == 'once'
    assert (job.status['state'], job.status['iter']) == ('suspended', 2 + ranks)
    assert verdict_after(job)[0] == 'identical'


@pytest.mark.simulated
def test_no_step_waits_for_a_gpu_that_lags_behind(tmp_path):
    from harness import simulated_gpu

    def lagging():
        def query(event):
            event.asked = getattr(event, 'asked', 0) + 1
            return event.asked > 1

        simulated_gpu.Event.query = query

    def note_waits(_):
        toy.record('waits', by=simulated_gpu.WAITS)

    job = Job(tmp_path, device='gpu', config=on_gpu.AMP, before=lagging, workers=1, **SHORT,
              hooks=[resume_hook(overlap=3, save_every=4)])
    job.launch(at={3: 'SIGTERM'}, expect=75)
    # With this hook, the batch is on the device too.
    verdict, log = verdict_after(job, hooks=[*job.options.hooks, dict(type='PrefetchHook')],
                                 at={11: note_waits})
    assert verdict == 'identical' and 'Iterations 4 to 6' in log
    waits = job.events('waits')[0]['by']
    assert waits and not waits.keys() & {'steps.py', 'checker.py', 'contents.py'}


def test_a_dataset_in_another_order_is_named_and_a_moved_one_is_not(tmp_path):
    job = Job(tmp_path, dataset='harness.hidden.Listed', **SHORT)
    job.launch(at={3: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact' not in job.launch(at={6: 'SIGTERM'}, env={'ROOT': '/mnt/données 2'},
                                             expect=75).log
    assert ('Not bit-exact: Listed.files now has its samples in another order, or has other '
            'samples, so some samples will repeat') in job.launch(env={'ORDER': '1'}).log
    assert len(job.events('load')) == 48


@pytest.mark.long
def test_static_graph_on_three_ranks(tmp_path):
    def as_plain_ddp(runner, train):
        """MMCV's own `train_step` goes past the part of DDP that a static graph needs."""
        wrapper = runner.model
        wrapper._set_static_graph()

        def train_step(data, *_):
            loss, log_vars = wrapper.module._parse_losses(wrapper(**data))
            return dict(loss=loss, log_vars=log_vars, num_samples=4)

        wrapper.train_step = train_step
        train()

    config, drive = (({'model_wrapper_cfg.static_graph': True}, None) if STACK == 'engine'
                     else ({}, as_plain_ddp))
    job = Job(tmp_path, ranks=3, samples=96, config=config, drive=drive, **SHORT)
    job.launch(at={3: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(drive=drive)
