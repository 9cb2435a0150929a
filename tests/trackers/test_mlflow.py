"""MLflow's real client, with a file store and with its real server."""
import importlib
import os
import shutil
import signal
import sys
import time

import pytest

from harness import STACK, Job
from harness.curves import logging_to
from harness.jobs import wait_for
from harness.tracker_servers import PASSWORD, mlflow_server
from harness.trackers import LOSS, SCORE, hang_mlflow, losses, once_sent, scores
from harness.validating import assert_metrics_have_ended, open_gates, validating
from mm_trainhooks.logs import closing

pytestmark = pytest.mark.slow  # MLflow takes seconds to import
engine_only = pytest.mark.skipif(STACK != 'engine', reason='only MMEngine opens a run by itself')


@pytest.fixture
def store(tmp_path, local_trackers):
    importlib.import_module('mlflow.pytorch' if STACK == 'legacy' else 'mlflow')  # once
    return Store(tmp_path / 'store')


class Store:
    def __init__(self, folder, uri=None):
        self.folder, self.uri = folder, uri or folder.as_uri()

    @property
    def client(self):
        return sys.modules['mlflow'].tracking.MlflowClient(self.uri)

    @property
    def runs(self):
        experiment = self.client.get_experiment_by_name('toy')
        return sorted((run.info for run in self.client.search_runs([experiment.experiment_id])),
                      key=lambda info: info.start_time)

    def curve(self, run, name=LOSS):
        return [(point.step, point.value)
                for point in self.client.get_metric_history(run.run_id, name)]


def job_in(folder, store=None, **options):
    arguments = (dict(log_model=False) if STACK == 'legacy' else dict(
        tracking_uri=store and store.uri,
        tracked_config_keys=['train_cfg']))
    return Job(folder, config=logging_to(mlflow=dict(exp_name='toy', tags={'a': 'b'}, **arguments)),
               **{'epochs': 2, 'stock_checkpoints': None, **options})


def test_one_run_has_each_step_once_and_is_scheduled_while_it_waits(tmp_path, store):
    job = job_in(tmp_path, store)
    job.launch(at={6: 'SIGTERM'}, expect=75)
    first, = store.runs
    assert first.status == 'SCHEDULED'
    job.launch(at={10: once_sent(signal.SIGKILL)}, expect=-9)  # so that step 8 is trained again
    job.launch(at={14: 'raise'}, expect=1)
    assert [run.status for run in store.runs] == ['FAILED']
    assert 'MLflow failed' not in job.launch(epochs=3, resume=True).log  # with other parameters
    last, = store.runs
    assert last.run_id == first.run_id and store.curve(last) == losses(job)
    assert len(losses(job)) == 9 and last.status != 'SCHEDULED'


def test_a_step_that_comes_out_differently_is_sent_again(tmp_path, store):
    job = job_in(tmp_path, store, epochs=1, validate=False)
    job.launch(at={6: once_sent(signal.SIGKILL)}, expect=-9)
    job.launch(lr=0.01)
    run, = store.runs
    assert [step for step, _ in store.curve(run)] == [4, 4, 8, 12]
    assert store.curve(run)[1:] == losses(job)


def test_a_score_that_came_late_is_not_sent_again_after_a_kill(tmp_path, store):
    def let_the_score_arrive(runner):
        open_gates()
        wait_for(lambda: job.events('metric'))
        assert_metrics_have_ended(job)

    job = validating(tmp_path, dict(gated=[12]), epochs=2, loop='iter', stock_checkpoints=None,
                     config=job_in(tmp_path, store).options.config)
    job.launch(at={17: let_the_score_arrive, 22: once_sent(signal.SIGKILL)}, expect=-9)
    run, = store.runs
    assert [step for step, _ in store.curve(run, SCORE)] == [12]
    job.launch()
    assert store.curve(run, SCORE) == list(zip([12, 24], scores(job)))
    assert store.curve(run) == losses(job)


def test_a_copy_a_branch_and_a_deleted_run_each_begin_another(tmp_path, store):
    job, twin = (job_in(tmp_path / name, store, loop='iter') for name in ('one', 'two'))
    job.launch(at={14: 'SIGTERM'}, expect=75)
    first, = store.runs
    before = store.curve(first)
    shutil.copytree(job.work_dir, twin.work_dir, symlinks=True)
    twin.launch(at={18: 'SIGTERM'}, expect=75)
    store.client.delete_run(store.runs[1].run_id)
    assert 'MLflow could not go on with the run' in twin.launch().log
    _, new = store.runs
    assert store.curve(new) == losses(twin)
    assert [value for _, value in store.curve(new, SCORE)] == scores(twin)

    job.launch(resume=job.checkpoints[0], at={18: 'SIGTERM'}, expect=75)
    assert len(store.runs) == 3 and store.curve(first) == before


@engine_only
def test_a_server_with_system_metrics_and_a_user_who_may_only_edit(tmp_path, store, monkeypatch):
    def measured(runner, train):
        """A real model takes so long to build that the first system metrics precede the hooks."""
        mlflow = sys.modules['mlflow']
        wait_for(lambda: time.sleep(0.2) or mlflow.get_run(
            mlflow.active_run().info.run_id).data.metrics)
        train()

    with mlflow_server(tmp_path) as uri:
        monkeypatch.delenv('MLFLOW_ALLOW_FILE_STORE')  # as a user has it
        monkeypatch.setenv('MLFLOW_TRACKING_USERNAME', 'admin')
        monkeypatch.setenv('MLFLOW_TRACKING_PASSWORD', PASSWORD)
        served = Store(None, uri)
        served.client.create_experiment('toy')
        job = job_in(tmp_path, served, drive=measured, env=dict(
            MLFLOW_TRACKING_USERNAME='editor', MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING='true',
            MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL='0.5'))
        job.launch(at={6: 'SIGTERM'}, expect=75)
        assert 'MLflow failed' not in job.launch().log
        run, unused = served.runs
        assert served.curve(run) == losses(job) and run.status == 'FINISHED'
        assert (unused.status, unused.run_name) == ('KILLED', f'unused (see {run.run_id})')


def test_the_users_id_and_the_scripts_own_run_win(tmp_path, store):
    job = job_in(tmp_path, store)
    job.launch(at={6: 'SIGTERM'}, expect=75)
    ours, = store.runs
    theirs = store.client.create_run(ours.experiment_id, start_time=1000).info
    job.launch(env={'MLFLOW_RUN_ID': theirs.run_id}, at={14: 'SIGTERM'}, expect=75)
    time.sleep(1 - time.time() % 1)  # only forks are quick enough to share a log folder's timestamp
    job.launch(before=lambda: sys.modules['mlflow'].start_run(experiment_id=ours.experiment_id))
    assert store.curve(ours) + store.curve(theirs) + store.curve(store.runs[2]) == losses(job)


@engine_only
def test_without_a_tracking_uri_one_store_moves_with_the_work_dir(tmp_path, store):
    job, moved = job_in(tmp_path / 'old é'), job_in(tmp_path / 'new é')
    job.launch(at={6: 'SIGTERM'}, expect=75)
    job.work_dir.rename(moved.work_dir)
    refused = moved.launch(env={'MLFLOW_ALLOW_FILE_STORE': 'false'}, expect=1)  # as by default
    assert 'set `MLFLOW_ALLOW_FILE_STORE=true`' in refused.log
    moved.launch(at={14: 'SIGTERM'}, expect=75)
    store = Store(moved.work_dir / 'mlruns')
    run, = store.runs
    assert store.curve(run) == losses(moved)
    assert [path.parent.name for path in moved.work_dir.rglob('metrics')] == [run.run_id]
    moved.launch(resume=moved.checkpoints[0])  # a new run in the old experiment
    assert not job.work_dir.exists() and [run.status for run in store.runs][1:] == ['FINISHED']
    for run in store.runs:
        assert 'config.py' in [each.path for each in store.client.list_artifacts(run.run_id)]


def test_a_store_that_fails_or_hangs_costs_no_checkpoint_and_no_row(tmp_path, store):
    def lose_the_store(runner):
        os.rename(store.folder, tmp_path / 'gone')
        store.folder.write_text('no folder')

    job = job_in(tmp_path, store)
    log = job.launch(at={2: lose_the_store, 14: 'SIGTERM'}, expect=75).log
    assert 'MLflow failed, and misses what it was sent' in log
    assert job.checkpoints[-1].name.startswith('iter_0000000014')
    if STACK == 'legacy':  # MMEngine fails by itself, before it has built any hook
        assert 'MLflow could not be opened' in job.launch(at={17: 'SIGTERM'}, expect=75).log
    store.folder.unlink()
    os.rename(tmp_path / 'gone', store.folder)
    job.launch(at={21: once_sent(signal.SIGTERM)}, expect=75)
    run, = store.runs
    assert store.curve(run) == losses(job)
    assert [value for _, value in store.curve(run, SCORE)] == scores(job)

    log = job.launch(before=lambda: setattr(closing, 'CLOSING_SECONDS', 1),
                     at={22: hang_mlflow, 23: 'SIGTERM'}, expect=75).log
    assert 'Leaving without MLflow, which did not finish within 1 s' in log
    assert job.checkpoints[-1].name.startswith('iter_0000000023')
