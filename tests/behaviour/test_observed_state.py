"""State that nobody declared comes back, and what cannot is named."""
import pytest
import torch

from harness import STACK, Job, stateful  # noqa: F401 - registers the hooks
from mm_trainhooks.resume.observed import carrier

RESUME = dict(type='AutoResumeHook')


def job_with(tmp_path, net=None, hook=None, resume=RESUME, **options):
    if net:
        options['net'] = f'harness.stateful.{net}'
    return Job(tmp_path, hooks=[resume, *[hook] * bool(hook)], **options)


def stop_and_finish(job, *stops):
    logs = [job.launch(at={stop: 'SIGTERM'}, expect=75).log for stop in stops]
    return [*logs, job.launch().log]


@pytest.mark.long
@pytest.mark.parametrize('net', ['Streaming', 'Banked'])
def test_temporal_models_on_two_ranks_with_a_stop_at_a_validation(tmp_path, loop, net):
    job = job_with(tmp_path, net, loop=loop, ranks=2, samples=96)
    job.assert_exact_over(('val', 12, 0), 17)


def test_a_stop_right_after_a_validation_keeps_the_flag_with_the_memory(tmp_path, loop):
    job_with(tmp_path, 'Streaming', loop=loop).assert_exact_over(('val', 12, 2), 13)


@pytest.mark.long
def test_the_pass_that_settles_three_ranks_leaves_no_trace_in_a_memory(tmp_path):
    job_with(tmp_path, 'Banked', ranks=3, samples=144, epochs=1).assert_exact_over(5)


def test_every_kind_of_value_comes_back_without_a_pickle_or_a_new_key(tmp_path):
    job = job_with(tmp_path, 'Everything')
    log = job.assert_exact_over(5, 17)
    assert log.count('Checkpoints also carry') == 3 and 'Everything.recent' in log
    safely = dict(weights_only=True) if torch.__version__ >= '2' else {}
    weights = torch.load(job.checkpoints[-1], **safely)['state_dict']
    assert list(weights) == [f'net.{key}' for key in stateful.Everything().state_dict()]


def test_a_kill_falls_back_on_a_stock_file_that_has_the_state(tmp_path):
    job = job_with(tmp_path, 'Everything', validate=False)
    job.launch(at={15: 'SIGKILL'}, expect=-9)
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)


def test_what_only_the_config_sets_follows_the_config(tmp_path):
    job = job_with(tmp_path, 'Everything', epochs=1)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    job.launch(env={'GAIN': '2'})
    assert [event['value'] for event in job.events('gain')] == [1] * 5 + [2] * 7


@pytest.mark.parametrize('hook', ['Teacher', 'FreezesOnce'])
def test_what_hooks_keep_and_do(tmp_path, loop, hook):
    job_with(tmp_path, hook=dict(type=hook), loop=loop).assert_exact_over(7, 17)


def test_a_layer_that_a_step_gives_a_second_name(tmp_path):
    job_with(tmp_path, 'SharesALayer', epochs=2).assert_exact_over(17)


@pytest.mark.parametrize('net, hook, named', [
    ('Locking', None, 'a resume starts Locking.ready afresh'),
    (None, dict(what='file'), 'a resume starts SetsUpLazily.ready afresh'),
    (None, dict(what='forward hook', start=2), 'torch hooks of Linear changed inside an epoch'),
    (None, dict(what='environment'), 'a resume starts SetsUpLazily.ready afresh')])
def test_a_flag_whose_effect_is_out_of_reach_starts_afresh_and_is_named(tmp_path, net, hook, named):
    job = job_with(tmp_path, net, hook and dict(type='SetsUpLazily', **hook), epochs=1,
                   dataset='harness.stateful.Piped')
    for log in stop_and_finish(job, 5):
        assert any('Not bit-exact' in line and named in line for line in log.splitlines())
    if hook and hook['what'] == 'environment':  # a launch loads its first batch before the hook
        job.launch(epochs=2, at={14: lambda runner: stateful.toy.record(
            'shift', value=stateful.os.environ.get('SHIFT'))})
        assert job.events('shift')[0]['value'] == '0.5'
    else:
        job.assert_same_as_uninterrupted()


def test_a_flag_comes_back_with_what_it_did_to_the_dataset(tmp_path, loop):
    job_with(tmp_path, hook=dict(type='SetsUpLazily', what='dataset', start=2), epochs=1, loop=loop,
             dataset='harness.stateful.Piped').assert_exact_over(5)


def hoarding_job(tmp_path, resume=RESUME):
    """The real limit of 256 MiB takes seconds to exceed."""
    return job_with(tmp_path, 'Hoarding', resume=resume, epochs=1,
                    before=lambda: setattr(carrier, '_SPARE_BYTES', 2**20))


def test_what_is_too_large_is_named_at_the_first_save(tmp_path):
    job = hoarding_job(tmp_path)
    assert 'Not bit-exact: Linear.activation take 2 MiB, beyond the limit of 1' in job.launch().log
    assert job.checkpoints[-1].stat().st_size < 2**20


@pytest.mark.parametrize('forget', [('Linear.activation',), 'linear'])
def test_what_is_forgotten_is_neither_saved_nor_named(tmp_path, forget):
    log = hoarding_job(tmp_path, {**RESUME, 'forget': forget}).launch().log
    assert 'Not bit-exact' not in log and 'Linear.activation' not in log.partition('Starting at')[2]


def test_carry_false_saves_no_attribute(tmp_path):
    job = job_with(tmp_path, 'Banked', resume={**RESUME, 'carry': False}, epochs=1)
    assert 'also carry' not in ''.join(stop_and_finish(job, 5))
    assert job.steps[5]['weights'] != job.uninterrupted().steps[5]['weights']


def test_a_memory_of_another_batch_size_starts_afresh_and_is_named(tmp_path):
    job = job_with(tmp_path, 'Streaming', hook=dict(type='FreezesOnce'))
    job.launch(at={18: 'SIGTERM'}, expect=75)
    log = job.launch(batch_size=8, at={12: lambda runner: stateful.toy.record(
        'frozen', value=not stateful.net_of(runner).backbone[0].weight.requires_grad)}).log
    assert 'Memory.embedding is not restored, because its shape may follow from' in log
    assert job.events('frozen')[0]['value']


def test_a_resume_never_trains_on_with_weights_left_out(tmp_path):
    job = job_with(tmp_path, 'IgnoresItsFile')
    job.launch(at={5: 'SIGTERM'}, expect=75)
    if STACK == 'engine':
        log = job.launch(expect=1).log
        assert 'net.head.weight, net.head.bias still differ from the file' in log
        assert len(job.steps) == 5
    else:  # there the weights are also copied in, one by one, before the hooks begin
        job.launch()
        job.assert_same_as_uninterrupted()


def test_generators_that_transforms_own_are_seeded_for_each_sample(tmp_path):
    job = Job(tmp_path, dataset='harness.stateful.OwnGenerators', epochs=2)
    job.launch(at={5: 'SIGTERM'}, workers=2, persistent=True, expect=75)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch(workers=1)
    job.assert_same_as_uninterrupted()
    assert len({noise[0] for step in job.steps for noise in step['noise']}) == 96


@pytest.mark.parametrize('env, warned', [({}, False), ({'USE_CACHED': '1'}, True)])
def test_a_mixer_is_warned_of_only_if_it_uses_its_cache(tmp_path, env, warned):
    job = Job(tmp_path, dataset='harness.stateful.CachedOnRequest', epochs=1, env=env)
    assert ('Shift mixes in samples' in job.launch().log) == warned


@pytest.mark.parametrize('workers, warned', [(0, False), (1, True)])
def test_a_change_that_running_workers_do_not_see_is_named(tmp_path, workers, warned):
    job = job_with(tmp_path, hook=dict(type='SetsUpLazily', what='dataset', start=2), epochs=1,
                   dataset='harness.stateful.Piped', workers=workers)
    log = job.launch(at={5: 'SIGTERM'}, expect=75).log
    assert ('a hook changed Piped.shift, which the running workers' in log) == warned
