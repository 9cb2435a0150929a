import re
import shutil
import types

import pytest

from harness import Job, annotated, toy
from mm_trainhooks.data.annotations import sharing
from mm_trainhooks.hooks import ShareAnnotationsHook

RESUME, SHARE = dict(type='AutoResumeHook'), dict(type='ShareAnnotationsHook')
SHORT = dict(dataset='harness.annotated.Samples', epochs=1, validate=False)
PACKED = ['PackedList', 'PackedDict', 'SharedBytes']


def assert_packed(job, rank=0):
    # The samples that are loaded for measuring get stand-ins of their own.
    seen = [each for each in job.events('tables', rank) if 'CountingList' not in each['kinds']]
    assert seen and all(each['kinds'] == PACKED and each['one'] for each in seen)
    return {tuple(block) for each in seen for block in each['blocks']}


@pytest.mark.parametrize('start_method', [
    'fork', pytest.param('spawn', marks=pytest.mark.slow)])
def test_alone_it_changes_no_batch_and_no_weight(tmp_path, loop, start_method):
    job = Job(tmp_path, loop=loop, hooks=[SHARE], workers=1, **SHORT)
    launch = job.launch(start_method=start_method)
    job.assert_same_as_uninterrupted(hooks=[])
    assert 'packed Samples.data_bytes, ' in launch.log and 'one shared copy of 1.' in launch.log
    last = job.events('tables')[-1]  # MMEngine's iteration loop starts workers before any hook
    assert last['kinds'] == PACKED and last['one']


@pytest.mark.long
def test_ranks_and_workers_have_one_copy_of_what_is_equal_and_keep_what_is_not(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, SHARE], ranks=2, workers=1,
              **{**SHORT, 'dataset': 'harness.annotated.Sharded'})
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[RESUME])
    (_, size), = assert_packed(job, 0) | assert_packed(job, 1)
    assert 1 << 20 < size < 1.3 * (1 << 20)


@pytest.mark.parametrize('workers', [0, 1])
def test_a_datasets_edits_of_its_records_last(tmp_path, workers):
    job = Job(tmp_path, hooks=[SHARE], workers=workers,
              **{**SHORT, 'dataset': 'harness.annotated.EditsCanBus', 'epochs': 2})
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[])
    assert_packed(job)


@pytest.mark.long
@pytest.mark.parametrize('start_method', ['fork', pytest.param('spawn', marks=pytest.mark.slow)])
def test_a_hooks_edits_of_records_reach_the_workers_and_a_resume(tmp_path, start_method):
    relabel = dict(type='Relabel')
    job = Job(tmp_path, hooks=[RESUME, SHARE, relabel], workers=1, samples=16,
              **{**SHORT, 'epochs': 3})
    job.launch(at={10: 'SIGTERM'}, expect=75, start_method=start_method)
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[RESUME, relabel])
    assert job.result != job.uninterrupted(hooks=[RESUME]).result
    assert_packed(job)


def test_a_table_that_samples_read_by_the_thousand_stays_and_is_named(tmp_path):
    job = Job(tmp_path, hooks=[SHARE], **{**SHORT, 'dataset': 'harness.annotated.Map'})
    assert 'as they are: Map.nodes is read 2,000 times for each sample' in job.launch().log
    assert job.events('map')[-1]['kind'] == 'list'
    job.assert_same_as_uninterrupted(hooks=[])
    assert_packed(job)


def test_exclude(tmp_path):
    job = Job(tmp_path, hooks=[{**SHARE, 'exclude': 'samples.also_infos, Samples.nope'}], **SHORT)
    log = job.launch().log
    assert 'leaves out Samples.data_infos, as' in log and 'no table for Samples.nope in' in log
    assert job.events('tables')[-1]['kinds'] == ['list', *PACKED[1:]]


@pytest.mark.parametrize('exclude', [3, [None], True, {'a': 1}])
def test_bad_exclude(exclude):
    with pytest.raises(ValueError, match='exclude=.* is not a string'):
        ShareAnnotationsHook(exclude)


def test_what_cannot_be_packed_stays_and_is_named(tmp_path):
    job = Job(tmp_path, hooks=[SHARE], **{**SHORT, 'dataset': 'harness.annotated.WithLocks'})
    assert 'as they are: WithLocks.devkit.sample holds a lock.' in job.launch().log
    assert_packed(job)


def test_many_classes_stay_plain_for_stock_checkpoints(tmp_path):
    job = Job(tmp_path, hooks=[SHARE], **{**SHORT, 'dataset': 'harness.annotated.ManyClasses'})
    log = job.launch().log
    assert_packed(job)
    assert (job.work_dir / 'epoch_1.pth').exists()
    assert not re.search(r'ManyClasses\.(_metainfo|CLASSES|PALETTE)', log)


def test_a_table_that_the_sampler_shuffles_stays_one_object(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, 'Shuffler', annotated.Shuffler, raising=False)
    job = Job(tmp_path, hooks=[SHARE], sampler='Shuffler',
              **{**SHORT, 'dataset': 'harness.annotated.Ordered'})
    assert 'as they are: Ordered.order is also held elsewhere' in job.launch().log
    job.assert_same_as_uninterrupted(hooks=[])
    assert_packed(job)


def test_a_dataset_that_a_hook_puts_in_is_packed_while_a_resume_watches_it(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, SHARE, dict(type='NewDataset')], **{**SHORT, 'epochs': 2})
    log = job.launch().log
    assert log.count('ShareAnnotationsHook packed') == 2 and 'as they are' not in log
    assert_packed(job)


def test_a_resume_repeats_a_hooks_edit_of_a_table(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, SHARE, dict(type='Curriculum')], samples=16,
              **{**SHORT, 'dataset': 'harness.annotated.Ordered', 'epochs': 3})
    assert 'Ordered.order' in job.launch(at={10: 'SIGTERM'}, expect=75).log
    log = job.launch().log
    job.assert_same_as_uninterrupted()
    assert 'as they are' not in log and 'Not bit-exact' not in log


def little_room():
    shutil.disk_usage = lambda path: types.SimpleNamespace(free=1 << 20)


def full_on_one_rank():
    def write_at(descriptor, content, offset, write=sharing.write_at):
        if offset:
            raise OSError(28, 'No space left on device')
        write(descriptor, content, offset)

    sharing.write_at = write_at


@pytest.mark.parametrize('trouble, ranks, message, kinds', [
    (little_room, 1, 'data_bytes does not fit in half', ['PackedList', 'PackedDict', 'ndarray']),
    (full_on_one_rank, 2, 'shares nothing, for lack of', ['list', 'dict', 'ndarray'])])
def test_without_enough_shared_memory_training_goes_on(tmp_path, trouble, ranks, message, kinds):
    job = Job(tmp_path, hooks=[SHARE], ranks=ranks, **SHORT)
    assert message in job.launch(before=trouble).log
    assert job.events('tables', ranks - 1)[-1]['kinds'] == kinds


def test_a_dataset_without_tables_says_so(tmp_path):
    assert 'has nothing to pack' in Job(tmp_path, hooks=[SHARE], epochs=1).launch().log
