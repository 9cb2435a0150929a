"""`verify` and `replay` on what only MMEngine has."""
import os
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from harness import main
from harness.project import Project, fork_trials
from mm_trainhooks import cli
from mm_trainhooks.trials import launch


@OPTIM_WRAPPERS.register_module()
class AlwaysOverflowing(AmpOptimWrapper):
    """The stock constructor insists on a GPU."""

    optim_context = OptimWrapper.optim_context

    def __init__(self, **arguments):
        OptimWrapper.__init__(self, **arguments)
        self.loss_scaler = torch.amp.GradScaler('cpu', init_scale=float('inf'))
        self._scale_update_param = None


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='no scaler for the CPU')
def test_replay_does_not_blame_the_model_for_the_loss_scale(tmp_path, capfd, monkeypatch):
    fork_trials(monkeypatch)
    project = Project(tmp_path, config={'optim_wrapper.type': 'AlwaysOverflowing'})
    project.launch(at={2: 'raise'}, expect=1)
    assert 'the step runs through' in project.replay(capfd, expect=1)


@pytest.mark.long
def test_digits_resumes_exactly(tmp_path, capfd, monkeypatch):
    pytest.importorskip('mm_trainhooks.stacks.engine.digits')
    fork_trials(monkeypatch)
    monkeypatch.chdir(tmp_path)
    config = Path(__file__).parents[2] / 'configs/digits.py'
    assert cli.main(['verify', str(config), '--iters', '4']) == 0
    output = capfd.readouterr().out
    assert 'to the bit, in all 10 iterations.\n' in output and 'Note' not in output
    assert not list(tmp_path.iterdir())


def test_a_config_that_imports_its_classes(tmp_path, capfd, monkeypatch):
    fork_trials(monkeypatch)
    project = Project(tmp_path)
    project.config.write_text('from mmengine.optim import OptimWrapper\n'
                              + project.config.read_text().replace("'OptimWrapper'",
                                                                   'OptimWrapper'))
    assert 'resumes exactly' in project.verify(capfd)


class NeedsAClass(Hook):
    """As mmdet's RoI extractor, it asks no registry."""

    def __init__(self, layer):
        layer['type']()


def test_a_class_that_builds_only_as_a_class_survives_the_stand_in_and_the_dump(
        tmp_path, capfd, monkeypatch):
    fork_trials(monkeypatch)
    monkeypatch.setattr(main.stack, 'NeedsAClass', NeedsAClass, raising=False)
    project = Project(tmp_path)
    project.config.write_text(
        'from harness.engine_job import NeedsAClass, ToyModel\nfrom torch.nn import ReLU\n'
        + project.config.read_text().replace("'ToyModel'", 'ToyModel')
        + "\ncustom_hooks = [dict(type=NeedsAClass, layer=dict(type=ReLU))]\n")
    assert 'resumes exactly' in project.verify(capfd)
    assert launch.execute([sys.executable, '-m', 'mm_trainhooks', 'train', str(project.config),
                           '--hooks', 'GradChecker', '--cfg-options',
                           'optim_wrapper.optimizer.lr=1e30'], dict(os.environ), None) == 1
    assert "'torch.nn.ReLU'" in (project.work_dir / project.config.name).read_text()
    assert 'The forward pass made' in project.replay(capfd)
