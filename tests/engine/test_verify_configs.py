"""`verify` on the configs that only MMEngine has."""
from pathlib import Path

import pytest

from harness.project import Project, fork_trials
from mm_trainhooks import cli


def test_digits_resumes_exactly(tmp_path, capfd, monkeypatch):
    pytest.importorskip('mm_trainhooks.stacks.engine.digits')
    fork_trials(monkeypatch)
    monkeypatch.chdir(tmp_path)
    config = Path(__file__).parents[2] / 'configs/digits.py'
    assert cli.main(['verify', str(config), '--iters', '4']) == 0
    assert capfd.readouterr().out.endswith('to the bit, in all 4 iterations.\n')
    assert not list(tmp_path.iterdir())


def test_a_config_that_imports_its_classes(tmp_path, capfd, monkeypatch):
    fork_trials(monkeypatch)
    project = Project(tmp_path)
    project.config.write_text('from mmengine.optim import OptimWrapper\n'
                              + project.config.read_text().replace("'OptimWrapper'",
                                                                   'OptimWrapper'))
    assert 'resumes exactly' in project.verify(capfd)
