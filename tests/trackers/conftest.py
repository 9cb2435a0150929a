import os

import pytest

from harness.trackers import local_settings
from mm_trainhooks.logs import closing

PREFIXES = ('WANDB_', 'MLFLOW_', 'CLEARML_', 'TRAINS_')


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(PREFIXES)]:
        monkeypatch.delenv(name)
    for name, value in local_settings(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(closing, 'CLOSING_SECONDS', 60)  # this machine may be busy
    (tmp_path / 'empty').mkdir()
    monkeypatch.chdir(tmp_path / 'empty')  # W&B takes a copy of the code that it finds here
