import itertools

import pytest
from torch.utils.data import BatchSampler, DataLoader

from mm_trainhooks import (
    InfiniteSkipIterationSampler,
    SkipIterationBatchSampler,
    SkipIterationSampler,
)

DATA = list(range(22))


def batches(loader, most=None):
    return [batch.tolist() for batch in itertools.islice(loader, most)]


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('batch_size', [1, 4])
def test_a_skip_counts_batches_and_holds_for_one_pass(batch_size, workers):
    sampler = SkipIterationSampler(DATA, seed=1)
    loader = DataLoader(DATA, batch_size, sampler=sampler, num_workers=workers)
    whole = batches(loader)
    sampler.skip_iter_at_epoch_x(3)
    assert len(loader) == len(whole)
    assert batches(loader) == whole[3:]
    assert batches(loader) == whole


def test_an_endless_stream_skips_from_its_start():
    def loader():
        return DataLoader(DATA, 4, sampler=InfiniteSkipIterationSampler(DATA, seed=1))

    skipping = loader()
    skipping.sampler.skip_iter_at_epoch_x(13)
    assert batches(skipping, 3) + batches(skipping, 4) == batches(loader(), 20)[13:]


@pytest.mark.parametrize('drop_last', [False, True])
def test_the_batch_sampler_skips_over_any_sampler(drop_last):
    sampler = SkipIterationBatchSampler(range(22), 4, drop_last)
    sampler.skip_iter_at_epoch_x(2)
    stock = BatchSampler(range(22), 4, drop_last)
    assert list(sampler) == list(stock)[2:]
    assert (list(sampler), len(sampler)) == (list(stock), len(stock))


def test_bad_arguments():
    with pytest.raises(ValueError, match='inner_iter=-1'):
        SkipIterationSampler(DATA).skip_iter_at_epoch_x(-1)
    with pytest.raises(ValueError, match='is empty'):
        InfiniteSkipIterationSampler([])
