import importlib
import os
import shutil
import subprocess
import sys

import pytest

from harness import STACK, Job
from harness.curves import json_path, logging_to, rows
from harness.trackers import hang_mlflow

pytestmark = pytest.mark.slow  # MLflow takes seconds to import
LOSS = 'loss' if STACK == 'engine' else 'train/loss'


@pytest.fixture
def store(tmp_path, local_trackers):
    importlib.import_module('mlflow.pytorch' if STACK == 'legacy' else 'mlflow')  # once
    return Store(tmp_path / 'store')


class Store:
    def __init__(self, folder):
        self.folder = folder

    @property
    def client(self):
        return sys.modules['mlflow'].tracking.MlflowClient(self.folder.as_uri())

    @property
    def runs(self):
        experiment = self.client.get_experiment_by_name('toy')
        return sorted((run.info for run in self.client.search_runs([experiment.experiment_id])),
                      key=lambda info: info.start_time)

    def curve(self, run):
        return [(point.step, point.value)
                for point in self.client.get_metric_history(run.run_id, LOSS)]


def job_in(folder, store=None, **options):
    arguments = (dict(log_model=False) if STACK == 'legacy' else dict(
        tracking_uri=store and store.folder.as_uri(),
        tracked_config_keys=['train_cfg']))
    return Job(folder, config=logging_to(mlflow=dict(exp_name='toy', tags={'a': 'b'}, **arguments)),
               **{'epochs': 2, 'stock_checkpoints': None, **options})


def losses(job):
    logged = [row['loss'] for row in rows(json_path(job.work_dir)) if 'loss' in row]
    return [(4 * number, pytest.approx(loss, abs=1e-5)) for number, loss in enumerate(logged, 1)]


def test_one_run_with_true_steps_that_is_scheduled_while_it_waits(tmp_path, store):
    job = job_in(tmp_path, store)
    job.launch(at={6: 'SIGTERM'}, expect=75)
    first, = store.runs
    assert first.status == 'SCHEDULED'
    job.launch(at={7: 'SIGKILL'}, expect=-9)
    job.launch(at={7: 'raise'}, expect=1)
    assert [run.status for run in store.runs] == ['FAILED']
    assert 'MLflow failed' not in job.launch(epochs=3, resume=True).log  # with other parameters
    last, = store.runs
    assert last.run_id == first.run_id and store.curve(last) == losses(job)
    assert len(losses(job)) == 9 and last.status != 'SCHEDULED'


def test_a_copy_a_new_line_and_a_deleted_run_each_begin_another(tmp_path, store):
    job, twin = job_in(tmp_path / 'one', store), job_in(tmp_path / 'two', store)
    job.launch(at={14: 'SIGTERM'}, expect=75)
    first, = store.runs
    before = store.curve(first)
    shutil.copytree(job.work_dir, twin.work_dir, symlinks=True)
    twin.launch(at={18: 'SIGTERM'}, expect=75)
    job.launch(resume=job.checkpoints[0], at={18: 'SIGTERM'}, expect=75)
    assert len(store.runs) == 3 and store.curve(first) == before

    store.client.delete_run(store.runs[1].run_id)
    assert 'MLflow no longer has the run' in twin.launch().log
    assert [step for step, _ in store.curve(store.runs[2])] == [20, 24]


def test_the_users_id_wins(tmp_path, store):
    job = job_in(tmp_path, store)
    job.launch(at={6: 'SIGTERM'}, expect=75)
    ours, = store.runs
    theirs = store.client.create_run(ours.experiment_id, start_time=1000).info
    job.launch(env={'MLFLOW_RUN_ID': theirs.run_id})
    assert store.curve(ours) + store.curve(theirs) == losses(job) and len(store.runs) == 2


@pytest.mark.skipif(STACK != 'engine', reason='MMCV 1.x leaves the store to MLflow')
def test_without_a_tracking_uri_the_work_dir_has_one_store(tmp_path, store):
    job = job_in(tmp_path)
    job.launch(at={6: 'SIGTERM'}, expect=75)
    job.launch()
    store = Store(job.work_dir / 'mlruns')
    run, = store.runs
    assert store.curve(run) == losses(job) and run.status == 'FINISHED'
    assert [path.parent.name for path in job.work_dir.rglob('metrics')] == [run.run_id]


@pytest.mark.skipif(STACK != 'engine', reason='MMCV 1.x leaves the store to MLflow')
def test_the_store_of_a_renamed_work_dir_keeps_its_artifacts(tmp_path, store):
    job, moved = job_in(tmp_path / 'old é'), job_in(tmp_path / 'new é')
    job.launch(at={6: 'SIGTERM'}, expect=75)
    job.work_dir.rename(moved.work_dir)
    moved.launch(at={10: 'SIGTERM'}, expect=75)
    moved.launch(resume=moved.checkpoints[0])  # a new run in the old experiment
    store = Store(moved.work_dir / 'mlruns')
    assert not job.work_dir.exists() and len(store.runs) == 2
    for run in store.runs:
        assert 'config.py' in [each.path for each in store.client.list_artifacts(run.run_id)]


def test_a_store_that_fails_costs_no_checkpoint(tmp_path, store):
    def lose_the_store(runner):
        os.rename(store.folder, tmp_path / 'gone')
        store.folder.write_text('no folder')

    job = job_in(tmp_path, store)
    log = job.launch(at={2: lose_the_store, 14: 'SIGTERM'}, expect=75).log
    assert 'MLflow failed, and misses what it was sent' in log
    assert 'Suspended at iteration 14' in log
    if STACK == 'legacy':  # MMEngine fails by itself, before it has built any hook
        assert 'MLflow could not be opened, so it misses this launch' in job.launch().log
        assert len(losses(job)) == 6


def test_a_store_that_hangs_holds_up_neither_training_nor_the_exit(tmp_path, store):
    job = job_in(tmp_path, store)
    done = subprocess.run([sys.executable, *job.command(at={2: hang_mlflow, 14: 'SIGTERM'})],
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert done.returncode == 75, done.stdout
    assert 'Leaving without MLflow, which did not finish within 5 s' in done.stdout
    assert job.checkpoints[-1].name.startswith('iter_0000000014')
