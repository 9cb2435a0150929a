import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Job, engine_job
from harness.jobs import free_port
from mm_trainhooks.cli import main
from mm_trainhooks.stacks.engine import configs
from mm_trainhooks.stopping import status

ROOT = Path(__file__).parents[2]
CONFIG = '''
custom_imports = dict(imports=['json'])
custom_hooks = [dict(type='EMAHook'){more}]
train_dataloader = dict(batch_size=2)
optim_wrapper = dict(type='OptimWrapper')
auto_scale_lr = dict(enable=False, base_batch_size=8)
'''


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """The config that the command would train."""
    def run(*flags, more=''):
        built = []
        runner = type('Runner', (), {'train': lambda self: None})
        monkeypatch.setattr(configs, 'build_runner', lambda cfg: built.append(cfg) or runner())
        monkeypatch.setenv('LOCAL_RANK', '0')
        (tmp_path / 'my config.py').write_text(CONFIG.format(more=more))
        assert main(['train', str(tmp_path / 'my config.py'), *flags]) == 0
        return built[0]
    return run


def test_hooks_are_appended_and_the_configs_own_are_kept(configured):
    cfg = configured()
    assert cfg.custom_hooks == [dict(type='EMAHook'), dict(type='mm_trainhooks.AutoResumeHook')]
    assert cfg.custom_imports == dict(imports=['json'])
    assert cfg.work_dir == 'work_dirs/my config'

    cfg = configured('--hooks', "autoresumehook(save_every='1h'), GradChecker",
                     more=", dict(type='AutoResumeHook', keep=5)")
    assert cfg.custom_hooks[1:] == [dict(type='AutoResumeHook', keep=5, save_every='1h'),
                                    dict(type='mm_trainhooks.GradChecker')]


def test_a_bare_resume_keeps_load_from_for_the_first_launch(configured):
    cfg = configured('--resume', '--cfg-options', 'load_from=pretrained.pth')
    assert (cfg.load_from, cfg.get('resume')) == ('pretrained.pth', None)


def test_the_flags_of_mmdet3d(configured):
    cfg = configured('--amp', '--auto-scale-lr', '--sync_bn', 'torch', '--launcher', 'slurm',
                     '--local_rank', '1', '--work-dir', 'out', '--resume', 'there', '--hooks',
                     '--cfg-options', 'train_dataloader.batch_size=4')
    assert (cfg.optim_wrapper.type, cfg.auto_scale_lr.enable, cfg.sync_bn, cfg.launcher) == (
        'AmpOptimWrapper', True, 'torch', 'slurm')
    assert (cfg.work_dir, cfg.resume, cfg.load_from) == ('out', True, 'there')
    assert cfg.train_dataloader.batch_size == 4
    assert cfg.custom_hooks[1:] == [dict(type='mm_trainhooks.SamplerSkipIterationHook')]


@pytest.mark.parametrize('words, cause', [
    (['typo.py'], 'no config file at typo.py'),
    ([__file__, '--hooks', 'AutoResume'], 'the hooks are AutoResumeHook,'),
    ([__file__, '--hooks', 'AutoResumeHook(keep=0)'], 'keep=0'),
    ([__file__, '--hooks', 'AutoResumeHook(keep=exit())'], 'keep must be a plain value')])
def test_mistakes_get_one_line(words, cause, capsys):
    assert main(['train', *words]) == 2
    assert cause in capsys.readouterr().err


def test_resume_takes_a_folder(tmp_path):
    def through_the_command(runner, train):
        runner.cfg.dump(tmp_path / 'toy.py')
        main(['train', str(tmp_path / 'toy.py'), '--work-dir', str(tmp_path / 'second'),
              '--resume', str(job.work_dir)])

    job = Job(tmp_path)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    log = job.launch(hooks=[], drive=through_the_command,
                     config=dict(experiment_name='again')).log
    assert 'Resuming at iteration 17' in log
    assert status.read(tmp_path / 'second')['state'] == 'finished'


@pytest.mark.slow
def test_dist_train_runs_two_ranks_on_the_cpu(tmp_path):
    job = Job(tmp_path / 'a folder', samples=96)
    config = engine_job.config(job.options, job.work_dir)
    config.pop('custom_hooks')
    config.dump(job.folder / 'toy.py')
    subprocess.run([ROOT / 'tools/dist_train.sh', job.folder / 'toy.py', '2'], check=True,
                   stdout=subprocess.DEVNULL, timeout=200,
                   env={**os.environ, 'PYTHON': sys.executable, 'PORT': str(free_port()),
                        'CUDA_VISIBLE_DEVICES': '', 'TOY_TRACE': os.devnull})
    assert [job.status[key] for key in ('state', 'iter', 'world_size')] == ['finished', 36, 2]
