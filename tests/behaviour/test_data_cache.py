"""DataCacheOperator, seen from the dataset: which files it opens, and which bytes it gets."""
import importlib.util
import os
import threading

import pytest

from harness import STACK, Job, loading, toy
from harness.jobs import wait_for
from mm_trainhooks.base import memory
from mm_trainhooks.data import cache_filler, shared_memory
from mm_trainhooks.hooks import DataCacheOperator, data_cache

pytestmark = pytest.mark.skipif(not shared_memory.FOLDER.is_dir(), reason='needs /dev/shm')
RESUME = dict(type='AutoResumeHook')
HAS_LOADER = importlib.util.find_spec('mmcv' if STACK == 'engine' else 'mmdet') is not None


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = loading.write_files(tmp_path / 'données 1')
    monkeypatch.setenv('TOY_FILES', str(root))
    return root


def cached(tmp_path, root, *others, split='points', max_bytes=None, **options):
    hook = dict(type='DataCacheOperator', data_root=str(root), split=split, max_bytes=max_bytes)
    options = {'dataset': 'harness.loading.Files', 'epochs': 2, **options}
    return Job(tmp_path / 'job', hooks=[hook, *others], **options)


def opened(job, rank=0):
    return {event['name'] for event in job.events('open', rank)}


def assert_true_bytes(job, root, rank=0):
    reads = job.events('read', rank)
    assert len(reads) >= 48
    for read in reads:
        assert read['digest'] == loading.digest((root / f'points/{read["index"]}.bin').read_bytes())


@pytest.mark.parametrize('workers', [0, 2])
def test_no_file_is_opened_and_augmentation_stays_random(tmp_path, root, loop, workers):
    job = cached(tmp_path, root, RESUME, loop=loop, workers=workers, persistent=bool(workers))

    def forget_early_workers(runner):
        toy.record('begun', opens=len(job.events('open')))

    log = job.launch(at={1: forget_early_workers}).log
    early = job.events('begun')[0]['opens']
    assert len(job.events('open')) == early
    assert early == 0 or (STACK, loop, workers) == ('engine', 'iter', 2)
    assert '48 of 48 files, 192 KiB' in log
    assert_true_bytes(job, root)
    noises = [tuple(noise) for step in job.steps for noise in step['noise']]
    assert len(set(noises)) == len(noises) == 96
    job.assert_same_as_uninterrupted(hooks=[RESUME], workers=0, persistent=False,
                                     dataset='harness.toy.Samples')


def test_alone_it_reaches_workers_that_the_loop_started_early(tmp_path, root):
    job = cached(tmp_path, root, loop='iter', workers=2, persistent=True, validate=False)
    job.launch(at={1: lambda runner: toy.record('begun', opens=len(job.events('open')))})
    assert len(job.events('open')) == job.events('begun')[0]['opens'] <= 16
    job.assert_same_as_uninterrupted(hooks=[])


@pytest.mark.skipif(not HAS_LOADER, reason='needs LoadImageFromFile')
@pytest.mark.parametrize('dataset, start_method', [
    pytest.param('Images', 'spawn', marks=pytest.mark.slow), ('ImagesByClient', 'fork'),
    *[('ImagesByName', 'fork')] * (STACK == 'engine')])
def test_stock_image_loading(tmp_path, root, dataset, start_method):
    job = cached(tmp_path, root, split=('points', 'images'), epochs=1, validate=False, workers=1,
                 start_method=start_method, dataset=f'harness.loading.{dataset}')
    job.launch()
    assert opened(job) == set()
    import cv2
    assert {read['index']: read['digest'] for read in job.events('read')} == {
        index: loading.digest(cv2.imread(f'{root}/images/{index}.png').tobytes())
        for index in range(48)}


def test_one_copy_for_two_ranks_of_two_workers(tmp_path, root):
    job = cached(tmp_path, root, ranks=2, workers=2, persistent=True, validate=False)
    job.launch()
    reads = job.events('read', 0) + job.events('read', 1)
    assert len({read['pid'] for read in reads}) == 4
    (_, size), = {tuple(block) for read in reads for block in read['blocks']}
    assert 48 * 4096 <= size < 1.1 * 48 * 4096
    for rank in (0, 1):
        assert opened(job, rank) == set()
        assert_true_bytes(job, root, rank)


def test_each_node_gets_its_own_copy(tmp_path, root):
    def separate_nodes():
        shared_memory.FOLDER = tmp_path / f'node{os.environ["RANK"]}'
        shared_memory.FOLDER.mkdir()

    job = cached(tmp_path, root, ranks=2, validate=False)
    log = job.launch(before=separate_nodes).log
    assert 'on 2 of 2 nodes' in log
    assert opened(job, 0) == opened(job, 1) == set()
    assert job.events('read', 0)[0]['blocks'] != job.events('read', 1)[0]['blocks']


def test_beyond_the_budget_files_come_from_storage(tmp_path, root):
    job = cached(tmp_path, root, max_bytes='40K')
    log = job.launch().log
    assert '10 of 48 files' in log and '38 beyond the budget of 40 KiB' in log
    assert len(opened(job)) == 38
    assert_true_bytes(job, root)


def test_budget_follows_free_memory(tmp_path, root):
    def scarce():
        shared_memory.free_bytes = lambda: 10 * 4096

    job = cached(tmp_path, root, epochs=1, validate=False)
    assert '5 of 48 files' in job.launch(before=scarce).log
    log = cached(tmp_path, root, max_bytes=1e12, epochs=1, validate=False).launch(before=scarce).log
    assert 'is cut to 32 KiB' in log and '8 of 48 files' in log


def test_changed_files_are_never_served(tmp_path, root):
    def change(runner):
        rewritten, replaced = root / 'points/1.bin', root / 'points/2.bin'
        status = rewritten.stat()
        rewritten.write_bytes(b'1' * 4096)
        os.utime(rewritten, ns=(status.st_atime_ns, status.st_mtime_ns))
        (root / 'new').write_bytes(b'2' * 4096)
        (root / 'new').replace(replaced)
        (root / 'points/3.bin').rename(root / 'points/gone')
        with pytest.raises(FileNotFoundError):
            loading.stock_get(root / 'points/3.bin')
        (root / 'points/3.bin').write_bytes(b'')
        job.forget_events()

    job = cached(tmp_path, root, validate=False)
    job.launch(at={12: change})
    assert_true_bytes(job, root)
    assert opened(job) == {'1.bin', '2.bin', '3.bin'}


def test_links_relative_paths_and_odd_files(tmp_path, root):
    (tmp_path / 'alias').symlink_to(root)
    (root / 'points/loop').symlink_to(root / 'points')
    (root / 'points/dangling').symlink_to('nowhere')
    os.mkfifo(root / 'points/pipe')
    (root / 'points/5.bin').rename(root / 'elsewhere')
    (root / 'points/5.bin').symlink_to('../elsewhere')
    job = cached(tmp_path, root, split=['points/', 'points'], epochs=1)
    log = job.launch(before=lambda: os.chdir(tmp_path), env={'TOY_FILES': './alias'}).log
    assert '48 of 50 files' in log and '2 unreadable' in log
    assert opened(job) == set()
    assert_true_bytes(job, root)


def test_two_caches_and_the_way_out(tmp_path, root):
    def read_afterwards(runner, train):
        train()
        toy.record('after', opens=len(job.events('open')), blocks=loading.cache_blocks())
        loading.stock_get(f'{root}/points/9.bin')

    images = dict(type='DataCacheOperator', data_root=str(root), split='images')
    job = cached(tmp_path, root, images, epochs=1)
    job.launch(drive=read_afterwards, at={2: lambda _: loading.stock_get(f'{root}/images/1.png')})
    assert len(job.events('read')[-1]['blocks']) == 2
    assert job.events('after') == [{'event': 'after', 'opens': 0, 'blocks': []}]
    assert opened(job) == {'9.bin'}


def test_a_killed_job_leaves_no_memory_behind(tmp_path, root):
    memory = tmp_path / 'shm'
    memory.mkdir()
    job = cached(tmp_path, root, RESUME, workers=2)
    launch = job.launch(before=lambda: setattr(shared_memory, 'FOLDER', memory),
                        at={3: 'SIGKILL'}, expect=-9)
    assert job.events('read')[0]['blocks']
    # A file with no name and no process is gone.
    assert list(memory.iterdir()) == []
    wait_for(lambda: not launch.survivors(), what='the workers to go')


def test_progress_is_shown(tmp_path, root):
    def slow_storage():
        reported, describe = threading.Event(), data_cache._describe

        def describe_and_let_go(filler, done):
            listed, line = filler.listed, describe(filler, done)
            if listed:
                reported.set()
            return line

        data_cache._PROGRESS_SECONDS, data_cache._describe = 0.02, describe_and_let_go
        cache_filler._let_timestamp_age = lambda status: reported.wait(30)

    log = cached(tmp_path, root, epochs=1).launch(before=slow_storage).log
    assert 'DataCacheOperator: 0 of 48 files' in log and 'is ready after' in log


def test_without_shared_memory_training_goes_on(tmp_path, root):
    job = cached(tmp_path, root, epochs=1)
    log = job.launch(before=lambda: setattr(shared_memory, 'FOLDER', tmp_path / 'absent')).log
    assert 'keeps nothing' in log
    assert len(opened(job)) == 48


def test_missing_split_names_the_folders_that_exist(tmp_path, root):
    log = cached(tmp_path, root, split='train').launch(expect=1).log
    assert "split='train' is not a folder" in log and "['images', 'points']" in log


@pytest.mark.parametrize('name, value', [
    ('data_root', 's3://bucket/kitti'), ('data_root', None), ('split', []), ('split', 3),
    ('split', ['a', None]), ('max_bytes', -1), ('max_bytes', '20 parsecs'), ('max_bytes', 0.5)])
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f'^{name}='):
        DataCacheOperator(**{'data_root': 'data', 'split': 'training', name: value})


@pytest.mark.parametrize('value, size', [
    (2e9, 2 * 10**9), ('2 GB', 2 * 10**9), ('2g', 2**31), ('1.5MiB', 3 * 2**19), ('12', 12)])
def test_sizes(value, size):
    assert DataCacheOperator('data', 'training', value).max_bytes == size


@pytest.mark.parametrize('membership, files', [
    ('0::/job/step', {'job/memory.max': '5000', 'job/step/memory.max': 'max',
                      'job/memory.stat': 'anon 700\nfile 4000\nshmem 300'}),
    ('3:cpu:/other\n4:memory:/job', {
        'memory/job/memory.limit_in_bytes': '5000',
        'memory/job/memory.stat': 'total_cache 4000\ntotal_rss 700\ntotal_shmem 300'})])
def test_a_jobs_memory_limit_bounds_what_is_free(tmp_path, monkeypatch, membership, files):
    for name, text in {'self/cgroup': membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + '\n')
    monkeypatch.setattr(memory, '_PROC', tmp_path)
    monkeypatch.setattr(memory, '_CGROUPS', tmp_path)
    assert shared_memory.free_bytes() == 4000
