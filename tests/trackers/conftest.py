import os

import pytest

from harness.trackers import local_settings


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(('WANDB_', 'MLFLOW_'))]:
        monkeypatch.delenv(name)
    for name, value in local_settings(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)  # W&B takes a copy of the code that it finds here
