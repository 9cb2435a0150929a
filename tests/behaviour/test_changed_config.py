import pytest

from harness import Job


def stopped(tmp_path, stop=17, **options):
    job = Job(tmp_path, **options)
    job.launch(at={stop: 'SIGTERM'}, expect=75)
    return job


def test_changes_are_listed_key_by_key_and_a_new_rate_takes_effect(tmp_path):
    job = stopped(tmp_path)
    log = job.launch(lr=0.01).log
    assert 'optimizer.lr: 0.05 -> 0.01' in log
    assert job.steps[17]['lr'] == pytest.approx(job.uninterrupted(lr=0.01).steps[17]['lr'])


def test_an_unchanged_config_draws_no_comment(tmp_path):
    assert 'has changed' not in stopped(tmp_path).launch().log


@pytest.mark.long
def test_an_extended_schedule_continues_with_both_rates_shown(tmp_path, loop):
    job = Job(tmp_path, loop=loop)
    job.launch()
    log = job.launch(epochs=5).log
    longer = job.uninterrupted(epochs=5)
    assert job.iterations == list(range(60))
    for key in ('lr', 'momentum', 'indices'):
        assert [step[key] for step in job.steps[36:]] == [step[key] for step in longer.steps[36:]]
    assert 'The schedule was extended' in log
    assert f'and is now {longer.steps[36]["lr"]:.6g}' in log


def test_another_batch_size_goes_on_through_the_unseen_samples(tmp_path):
    job = stopped(tmp_path, 18)
    assert 'batch size 4 -> 8' in job.launch(batch_size=8, at={10: 'SIGTERM'}, expect=75).log
    assert 'Resuming at iteration 10 ' in job.launch(batch_size=8).log
    second_epoch = [index for step in job.steps if step['epoch'] == 1 for index in step['indices']]
    assert sorted(second_epoch) == list(range(48))
    wider = job.uninterrupted(batch_size=8)
    for key in ('iter', 'batch_idx', 'lr'):
        assert [step[key] for step in job.steps[18:]] == [step[key] for step in wider.steps[9:]]


def test_another_batch_size_keeps_its_place_in_an_endless_stream(tmp_path):
    job = stopped(tmp_path, loop='iter')
    job.launch(batch_size=2, at={25: 'SIGTERM'}, expect=75)
    job.launch(batch_size=2)
    stream = [index for step in job.steps for index in step['indices']]
    assert stream == [index for step in job.uninterrupted().steps
                      for index in step['indices']][:17 * 4 + 19 * 2]


@pytest.mark.parametrize('options, change, cause, batches_left', [
    ({}, dict(samples=40), 'dataset length 48 -> 40', 5 + 10),
    (dict(sampler='Remembering'), dict(batch_size=8), 'batch size 4 -> 8', 3 + 6),
    (dict(sampler='Saving'), dict(ranks=2), 'number of ranks 1 -> 2', 6 + 12)])
def test_an_order_that_cannot_be_shared_out_goes_on_at_the_same_share(
        tmp_path, options, change, cause, batches_left):
    job = stopped(tmp_path, 18, **options)
    log = job.launch(**change).log
    assert cause in log and 'samples may repeat' in log
    assert len(job.steps) == 18 + batches_left


def test_a_projects_endless_sampler_goes_on_after_as_many_samples(tmp_path):
    job = stopped(tmp_path, 18, loop='iter', sampler='Endless')
    assert 'samples may repeat' in job.launch(batch_size=2).log
    stream = [index for step in job.steps for index in step['indices']]
    assert stream == [number * 7 % 48 for number in range(18 * 4 + 18 * 2)]


@pytest.mark.parametrize('options, change, cause', [
    ({}, dict(net='harness.toy.WiderNet'), 'net.backbone.0.weight (saved (16, 8), model (20, 8))'),
    ({}, dict(loop='iter'), 'counted epochs')])
def test_what_cannot_be_placed_is_refused(tmp_path, options, change, cause):
    job = stopped(tmp_path, **options)
    assert cause in job.launch(expect=1, **change).log
    job.launch()
    job.assert_same_as_uninterrupted()


def test_another_dataset_length_between_epochs_renumbers_the_iterations(tmp_path):
    job = stopped(tmp_path, ('after_train_epoch', 12), validate=False)
    assert 'dataset length 48 -> 40' in job.launch(samples=40).log
    assert job.iterations[12:] == list(range(10, 30))


def test_state_that_cannot_be_saved_fails_before_the_first_iteration(tmp_path):
    def drive(runner, train):
        next(hook for hook in runner.hooks if hasattr(hook, 'state')).state['file'] = object()
        train()

    job = Job(tmp_path)
    assert "hook.Counter.0['file'] is a object" in job.launch(drive=drive, expect=1).log
    assert not job.steps


def test_a_buffer_that_training_creates_comes_back(tmp_path):
    job = stopped(tmp_path, net='harness.toy.NetWithMemory')
    job.launch()
    job.assert_same_as_uninterrupted()


def test_a_parameter_that_is_only_sometimes_used(tmp_path):
    """Before torch 2, its gradient stays at zero, not None, and momentum keeps moving it."""
    job = stopped(tmp_path, net='harness.toy.NetWithRareBranch')
    job.launch()
    job.assert_same_as_uninterrupted()
