"""Runs in the environments that have mmdet3d, and so numba."""
import importlib.util
import os

import pytest

from harness import Job

pytestmark = pytest.mark.skipif(not importlib.util.find_spec('numba'), reason='needs numba')
PROJECT = {
    'augment.py': 'import numba, geometry\n@numba.njit\ndef augment(x): return geometry.scale(x)\n',
    'geometry.py': 'import numba\nfrom sizes import FACTOR\n'
                   '@numba.njit\ndef scale(x): return FACTOR * x\n',
    'sizes.py': 'FACTOR = 0.5\n'}


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name in ('NUMBA_DISABLE_JIT', 'NUMBA_CACHE_DIR'):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / 'project').mkdir()
    for name, text in PROJECT.items():
        (tmp_path / 'project' / name).write_text(text)
    return Job(tmp_path, dataset='harness.jitted.Samples', validate=False, workers=1,
               env={'TOY_PROJECT': str(tmp_path / 'project')})


def last_load(job, iteration, **changes):
    job.launch(at={iteration: 'SIGTERM'}, expect=75, **changes)
    event = job.events('jit')[-1]
    return event['compiled'], event['shift']


def test_only_the_first_worker_of_a_run_compiles(job):
    assert last_load(job, 3) == (1, 0.5)
    assert last_load(job, 15) == (0, 0.5)
    job.launch()
    # A folder that cannot be written, even by root: there each worker compiles, as in stock.
    unwritable = {**job.options.env, 'NUMBA_CACHE_DIR': os.devnull}
    job.assert_same_as_uninterrupted(env=unwritable)
    assert all(event['compiled'] for event in job.uninterrupted(env=unwritable).events('jit'))
    assert len(list(job.work_dir.glob('numba_cache/*'))) == 2
    assert not list(job.folder.glob('project/**/*.nb?'))


def test_the_cache_can_be_turned_off(job):
    for iteration in (1, 2):
        hooks = [dict(type='AutoResumeHook', numba_cache=False)]
        assert last_load(job, iteration, hooks=hooks) == (1, 0.5)
    assert not (job.work_dir / 'numba_cache').exists()


def test_a_stale_torn_or_foreign_cache_costs_only_time(job):
    last_load(job, 1)
    (job.folder / 'project/sizes.py').write_text('FACTOR = 0.25\n')  # two files from `augment`
    assert last_load(job, 2) == (1, 0.25)
    for path in job.work_dir.glob('numba_cache/*'):
        content = bytearray(path.read_bytes())
        content[len(content) // 3] ^= 1
        path.write_bytes(content)
    assert last_load(job, 3) == (1, 0.25)
    assert last_load(job, 4) == (0, 0.25)
    if os.geteuid() == 0:
        for path in job.work_dir.glob('numba_cache/*'):
            os.chown(path, 12345, -1)
        assert last_load(job, 5) == (1, 0.25)


@pytest.mark.slow
def test_spawned_workers_use_the_users_folder_that_two_ranks_filled(job):
    env = {**job.options.env, 'NUMBA_CACHE_DIR': str(job.folder / 'mine é')}
    last_load(job, 1, ranks=2, env=env)
    assert last_load(job, 4, ranks=2, env=env, start_method='spawn') == (0, 0.5)
    assert not (job.work_dir / 'numba_cache').exists()
    assert len(list(job.folder.glob('mine é/*/*'))) == 2
