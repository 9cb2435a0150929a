"""W&B's real client and helper process: offline, and with a stand-in for its server."""
import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import STACK, Job
from harness.curves import logging_to
from harness.tracker_servers import WandbStandIn
from harness.trackers import (
    LOSS,
    SCORE,
    hang_wandb,
    losses,
    scores,
    terminate_every_process,
    wandb_records,
    wandb_rows,
)
from harness.validating import open_gates, validating
from mm_trainhooks.logs import closing

pytestmark = pytest.mark.slow  # each launch starts W&B's own process
VALIDATED = [12, 24] if STACK == 'engine' else [13, 25]  # as MMCV's hook counts
# Calls to a helper that has died may never return.
PREEMPTED = dict(before=lambda: setattr(closing, 'CLOSING_SECONDS', 1), expect=75)


@pytest.fixture(autouse=True)
def imported_once(local_trackers):
    importlib.import_module('wandb')


def job_in(folder, **arguments):
    more = dict(log_artifact=False) if STACK == 'legacy' else {}
    return Job(folder, epochs=2, stock_checkpoints=None,
               config=logging_to(wandb=dict(init_kwargs=dict(project='toy', **arguments), **more)))


@pytest.fixture
def server(monkeypatch, local_trackers):
    with WandbStandIn() as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        yield server


def curve(history, name):
    return [(row['global_step'], row[name]) for row in history if name in row]


def assert_has_each_step_once(history, job):
    assert curve(history, LOSS) == losses(job) and len(losses(job)) == 6
    assert curve(history, SCORE) == list(zip(VALIDATED, scores(job)))


class Launches:
    """Each leaves one offline folder, which is renamed before the next can get its name."""

    def __init__(self, folder):
        self._folder, self.files = folder, []

    def add(self, job, **launch):
        done = job.launch(**launch)
        path, = (path for path in self._folder.rglob('run-*.wandb') if path not in self.files)
        kept = path.parent.rename(path.parent.with_name(f'kept_{len(self.files)}'))
        self.files.append(kept / path.name)
        return done

    @property
    def ids(self):
        return [path.stem[len('run-'):] for path in self.files]


def lose_the_helper(runner):
    terminate_every_process(runner, helpers_get=signal.SIGKILL)


def test_offline_launches_share_an_id_and_have_each_step_once(tmp_path):
    job, twin, launches = job_in(tmp_path / 'one'), job_in(tmp_path / 'two'), Launches(tmp_path)
    launches.add(job, at={('val', 12, 1): 'SIGTERM'}, expect=75)
    launches.add(job, at={18: terminate_every_process}, **PREEMPTED)
    shutil.copytree(job.work_dir, twin.work_dir, symlinks=True,
                    ignore=shutil.ignore_patterns('wandb'))
    launches.add(job, at={21: lose_the_helper}, **PREEMPTED)
    assert 'Sending W&B' in launches.add(job).log
    assert len(set(launches.ids)) == 1
    kinds = [{record.WhichOneof('record_type') for record in wandb_records(path)}
             for path in launches.files]
    assert ['preempting' in each for each in kinds] == [True, False, False, False]
    history = [row for path in launches.files for row in wandb_rows(path)]
    assert_has_each_step_once(history, job)
    assert all(row['_step'] == row['global_step'] for row in history)

    launches.add(twin)
    assert launches.ids[-1] != launches.ids[0]
    assert_has_each_step_once(wandb_rows(launches.files[-1]), twin)


def test_the_users_id_and_resume_mode_win(tmp_path):
    folder, launches = tmp_path / 'job', Launches(tmp_path)
    launches.add(job_in(folder), at={5: 'SIGTERM'}, expect=75)
    launches.add(job_in(folder, id='theirs'), at={6: 'SIGTERM'}, expect=75)
    launches.add(job_in(folder, resume='never'), at={9: 'SIGTERM'}, expect=75)
    assert launches.ids[1] == 'theirs' and len(set(launches.ids)) == 3
    assert [step for step, _ in curve(wandb_rows(launches.files[2]), LOSS)] == [8]


@pytest.mark.parametrize('mode', ['online', 'shared'])
def test_rows_that_died_with_the_helper_are_sent_by_the_next_launch(tmp_path, server, mode):
    job = job_in(tmp_path, mode=mode)
    job.launch(at={('val', 12, 1): 'SIGTERM'}, expect=75)
    run, = server.runs.values()
    assert run['preempted'] and curve(run['rows'], LOSS) == losses(job)
    server.is_far = True
    job.launch(at={18: terminate_every_process}, **PREEMPTED)
    server.is_far = False
    log = job.launch().log
    assert 'Sending W&B 2 row(s)' in log and 'W&B failed' not in log
    assert list(server.runs.values()) == [run]
    assert_has_each_step_once(run['rows'], job)


def test_a_score_that_comes_late_is_shown_at_its_own_iteration(tmp_path, server):
    job = validating(tmp_path, dict(gated=[12]), epochs=2, config=job_in(tmp_path).options.config)
    job.launch(at={18: open_gates, 22: 'SIGTERM'}, expect=75)
    job.launch()
    run, = server.runs.values()
    assert_has_each_step_once(run['rows'], job)
    steps = [row['global_step'] for row in run['rows']]
    assert steps != sorted(steps)


def test_a_deleted_run_is_replaced_once(tmp_path, server):
    job = job_in(tmp_path)
    job.launch(at={('val', 12, 1): 'SIGTERM'}, expect=75)
    assert 'Sending' not in job.launch(at={14: 'SIGTERM'}, expect=75).log
    assert curve(*(run['rows'] for run in server.runs.values()), SCORE) == [
        (VALIDATED[0], *scores(job))]  # under a step that W&B had passed
    server.delete(*server.runs)
    assert 'W&B could not go on with the run' in job.launch(at={18: 'SIGTERM'}, expect=75).log
    assert 'W&B could not' not in job.launch().log
    run, = server.runs.values()
    assert_has_each_step_once(run['rows'], job)


@pytest.mark.skipif(STACK != 'legacy', reason='MMDetWandbHook is for MMCV 1.x')
def test_an_edited_config_reaches_mmdets_own_hook(tmp_path, server):
    importlib.import_module('mmdet.core.hook')

    def with_dumped_config(runner, train):
        runner.meta['exp_name'] = 'dumped.py'
        (job.work_dir / 'dumped.py').write_text(f'note = {len(job.checkpoints)}\n')
        train()

    job = Job(tmp_path, epochs=1, validate=False, drive=with_dumped_config, config=logging_to(
        MMDetWandbHook=dict(init_kwargs=dict(project='toy'), interval=4, by_epoch=False,
                            num_eval_images=0)))
    job.launch(at={6: 'SIGTERM'}, expect=75)
    assert 'W&B could not' not in job.launch(at={10: 'SIGTERM'}, expect=75).log
    run, = server.runs.values()
    assert curve(run['rows'], LOSS) == losses(job) and len(losses(job)) == 2
    assert json.loads(run['config'])['note']['value'] == 1


def test_a_client_that_hangs_holds_up_neither_training_nor_the_exit(tmp_path):
    job, log = job_in(tmp_path), tmp_path / 'output'
    try:
        with open(log, 'w') as output:  # a pipe would stay open in the frozen process
            done = subprocess.run([sys.executable, *job.command(at={2: hang_wandb, 14: 'SIGTERM'})],
                                  stdout=output, stderr=output, timeout=300)
    finally:
        with contextlib.suppress(OSError):
            os.kill(int((job.work_dir / 'frozen').read_text()), signal.SIGKILL)
    assert done.returncode == 75, log.read_text()
    assert 'Leaving without W&B, which did not finish within 5 s' in log.read_text()
    assert job.checkpoints[-1].name.startswith('iter_0000000014')
