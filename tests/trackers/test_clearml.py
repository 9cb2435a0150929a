"""ClearML's real client, with a stand-in for its server."""
import importlib

import pytest

from harness import STACK, Job
from harness.curves import logging_to
from harness.tracker_servers import ClearmlStandIn
from harness.trackers import LOSS, losses, terminate_every_process

pytestmark = pytest.mark.slow  # ClearML takes seconds to import


@pytest.fixture
def server(monkeypatch, local_trackers):
    with ClearmlStandIn() as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        # This would ask ClearML's site for updates, and scan all installed packages.
        monkeypatch.setattr(importlib.import_module('clearml').Task, '_update_repository',
                            lambda task: None)
        yield server


def reporting_from_a_thread():
    """By default ClearML reports from a process, and takes 10 s to close."""
    importlib.import_module('clearml').Task._report_subprocess_enabled = False


def curve(server, task):
    return sorted((step, value) for (name, step), value in server.scalars[task['id']].items()
                  if name == LOSS)


def test_one_task_goes_on_and_a_suspension_uploads_no_checkpoint(tmp_path, server):
    def train_and_close(runner, train):
        train()
        task = importlib.import_module('clearml').Task.current_task()
        if task:  # ClearML does this at exit, which a forked job skips
            task.close()

    job = Job(tmp_path, epochs=2, stock_checkpoints=None, drive=train_and_close,
              before=reporting_from_a_thread, config=logging_to(clearml=dict(init_kwargs=dict(
                  project_name='toy', task_name='toy', auto_resource_monitoring=False))))
    job.launch(at={6: 'SIGTERM'}, expect=75)
    task, = server.tasks.values()
    assert task['status'] == 'stopped' and curve(server, task) == losses(job)
    job.launch(at={14: terminate_every_process}, before=None, expect=75)
    job.launch(at={18: 'SIGTERM'}, expect=75)
    assert list(server.tasks.values()) == [task] and curve(server, task) == losses(job)
    assert not [name for name in server.uploads if name.endswith('.pth')]

    del server.tasks[task['id']]
    assert 'ClearML could not go on with the run' in job.launch().log
    new, = server.tasks.values()
    assert new['status'] == 'completed' and curve(server, new) == losses(job)
    assert any(name.endswith('.pth') for name in server.uploads) == (STACK == 'engine')
