import numpy as np
import pytest

from harness import Job


def test_order_and_initial_weights_are_those_of_a_run_without_the_plugin(tmp_path, loop):
    def weights_first(runner, train):
        from harness import toy
        hook = runner.hooks[-1]
        hook.before_train_iter = lambda runner, **_: toy.record(
            'initial', weights=toy.digest(runner.model.parameters()))
        train()

    ours, stock = Job(tmp_path / 'ours', loop=loop), Job(tmp_path / 'stock', loop=loop, hooks=[])
    for job in (ours, stock):
        job.launch(drive=weights_first)
    assert [step['indices'] for step in ours.steps] == [step['indices'] for step in stock.steps]
    assert ours.events('initial')[0] == stock.events('initial')[0]


@pytest.mark.long
def test_exact_false_leaves_training_as_it_is_and_says_so(tmp_path, loop):
    job = Job(tmp_path, loop=loop, hooks=[dict(type='AutoResumeHook', exact=False)], workers=1)
    assert 'exact=False' in job.launch().log
    job.assert_same_as_uninterrupted(hooks=[])


def test_augmentations_are_fresh_in_every_epoch_and_on_every_rank(tmp_path):
    job = Job(tmp_path, ranks=2, samples=96).uninterrupted()
    noise = np.array([step['noise'] for rank in (0, 1) for step in job.events('step', rank)])
    noise = noise.reshape(-1, 3)
    assert len(noise) == 3 * 96
    assert len(np.unique(noise)) == noise.size
    assert np.abs(np.corrcoef(noise.T)[np.triu_indices(3, 1)]).max() < 0.2


def test_step_seeds_follow_diff_rank_seed(tmp_path):
    def draws(diff_rank_seed):
        job = Job(tmp_path, ranks=2, samples=96, diff_rank_seed=diff_rank_seed).uninterrupted()
        return {job.events('step', rank)[-1]['counter'].split("'rank'")[0] for rank in (0, 1)}

    assert len(draws(False)) == 1
    assert len(draws(True)) == 2


def test_an_iterable_dataset_resumes_in_place_with_a_clear_message(tmp_path):
    job = Job(tmp_path, dataset='harness.toy.Stream')
    assert 'Stream is an IterableDataset' in job.launch(at={17: 'SIGTERM'}, expect=75).log
    job.launch()
    assert [index for step in job.steps for index in step['indices']] == 3 * list(range(48))


def test_a_sampler_whose_order_cannot_be_repeated_is_called_out(tmp_path):
    job = Job(tmp_path, sampler='Unrepeatable')
    job.launch(at={17: 'SIGTERM'}, expect=75)
    assert 'the sampler now gives another order' in job.launch().log
    assert job.iterations == list(range(36))
