import contextlib
import importlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import STACK, Job
from harness.curves import json_path, logging_to, rows
from harness.trackers import hang_wandb, wandb_records, wandb_rows

pytestmark = pytest.mark.slow  # each launch starts W&B's own process
LOSS, SCORE = ('loss', 'toy/accuracy') if STACK == 'engine' else ('train/loss', 'val/accuracy')


@pytest.fixture(autouse=True)
def imported_once(local_trackers):
    importlib.import_module('wandb')


def job_in(folder, **arguments):
    return Job(folder, epochs=2, stock_checkpoints=None,
               config=logging_to(wandb=dict(init_kwargs=dict(project='toy', **arguments))))


class Launches:
    """Each leaves one offline folder, which is taken away before the next can get its name."""

    def __init__(self, folder):
        self._folder, self.files = folder, []

    def add(self, job, **launch):
        job.launch(**launch)
        path, = (path for path in self._folder.rglob('run-*.wandb') if path not in self.files)
        self.files.append(self._folder / f'kept_{len(self.files)}' / path.name)
        path.parent.rename(self.files[-1].parent)

    @property
    def ids(self):
        return [path.stem[len('run-'):] for path in self.files]


def test_one_id_with_true_steps_and_a_mark_at_each_suspension(tmp_path):
    job, twin, launches = job_in(tmp_path / 'one'), job_in(tmp_path / 'two'), Launches(tmp_path)
    launches.add(job, at={6: 'SIGTERM'}, expect=75)
    launches.add(job, at={('val', 12, 1): 'SIGTERM'}, expect=75)
    shutil.copytree(job.work_dir, twin.work_dir, symlinks=True)
    launches.add(job)
    assert len(set(launches.ids)) == 1
    kinds = [{record.WhichOneof('record_type') for record in wandb_records(path)}
             for path in launches.files]
    assert ['preempting' in each for each in kinds] == [True, True, False]

    history = [row for path in launches.files for row in wandb_rows(path)]
    logged = [row['loss'] for row in rows(json_path(job.work_dir)) if 'loss' in row]
    assert [(row['_step'], row['global_step'], row[LOSS]) for row in history if LOSS in row] == [
        (4 * n, 4 * n, pytest.approx(loss, abs=1e-5)) for n, loss in enumerate(logged, 1)]
    late = STACK == 'legacy'  # as its hook counts
    assert [row['global_step'] for row in history if SCORE in row] == [12 + late, 24 + late]

    launches.add(twin)
    assert launches.ids[-1] != launches.ids[0]


def test_the_users_id_and_resume_mode_win(tmp_path):
    launches = Launches(tmp_path)
    launches.add(job_in(tmp_path), at={3: 'SIGTERM'}, expect=75)
    launches.add(job_in(tmp_path, id='theirs'), at={6: 'SIGTERM'}, expect=75)
    launches.add(job_in(tmp_path, resume='never'))
    assert launches.ids[1] == 'theirs' and len(set(launches.ids)) == 3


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
