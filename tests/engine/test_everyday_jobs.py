"""Each command of docs/everyday-jobs.md, on a few digits, and what the page says of its files."""
import functools
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from harness import Job, manual
from mm_trainhooks import cli
from mm_trainhooks.stopping import status

pytest.importorskip('sklearn')
pytest.importorskip('mmcv.transforms')

from mm_trainhooks.stacks.engine import configs, digits  # noqa: E402, F401 - imported once

PAGE = (manual.ROOT / 'docs/everyday-jobs.md').read_text()
BLOCKS = dict(re.findall(r'^#+ (.*)\n(?:(?!#).*\n)*?```bash\n((?:.*\n)*?)```', PAGE, re.M))
# The shell expands the loops and the quotes. Each command then runs in a fork of this process.
PRINT_WORDS = ''.join(f'{name}() {{ printf "%s\\0" {name} "$@"; printf "\\1"; }}\n'
                      for name in ('mm-trainhooks', 'python'))
SMALL = f'''_base_ = '{manual.ROOT}/configs/digits.py'
model = dict(width=4)
train_dataloader = dict(dataset=dict(indices=8), batch_size=4, num_workers=0,
                        persistent_workers=False)
val_dataloader = dict(dataset=dict(indices=4))
'''


class Shell:
    def __init__(self, folder):
        self.folder, self.work_dirs = folder, folder / 'work_dirs'
        (folder / 'configs').mkdir()
        (folder / 'configs/digits.py').write_text(SMALL)

    def call(self, function, expect=0):
        def drive(runner, train):
            os.chdir(self.folder)
            configs.Config.pretty_text = property(_unformatted)
            raise SystemExit(function())

        return Job(self.folder / 'toy', hooks=[]).launch(drive=drive, expect=expect).log

    def run(self, title, expect=0):
        printed = subprocess.check_output(['bash', '-c', PRINT_WORDS + BLOCKS[title]], text=True)
        return ''.join(self.call(functools.partial(_execute, command.split('\0')[:-1]), expect)
                       for command in printed.split('\1')[:-1])

    def weights(self, run):
        return torch.load(self.work_dirs / run / 'latest_iter.pth')['state_dict']

    def files(self, run):
        return {path: path.read_bytes() for path in (self.work_dirs / run).glob('*.pth')}


def _unformatted(config, formatted=configs.Config.pretty_text):
    """Formatting takes longer than the training does."""
    object.__setattr__(config, '_format_python_code', False)
    return formatted.fget(config)


def _execute(words):
    return exec(words[2], {}) if words[0] == 'python' else cli.main(words[1:])


def same(one, other):
    return all(torch.equal(one[key], other[key]) for key in one)


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.run('Everyday jobs')
    return shell


def test_every_command_of_the_page_is_tested():
    source = Path(__file__).read_text()
    assert len(BLOCKS) == PAGE.count('```bash')
    assert all(f"run('{title}'" in source for title in BLOCKS)


def test_the_rate_changes_in_a_stopped_run_and_not_in_a_finished_one(shell):
    before = shell.files('digits')
    assert 'optimizer.lr' in shell.run('Change the learning rate', expect=2)
    assert shell.files('digits') == before
    for path in before:
        if path.name != 'epoch_4.pth':
            path.unlink()
    assert 'the learning rate was' in shell.run('Change the learning rate')


@pytest.mark.long
def test_training_longer_and_leaving_the_plugin(shell):
    shell.run('Train longer')
    assert status.read(shell.work_dirs / 'digits')['iter'] == 24

    def stock():
        os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'  # MMEngine needs it from torch 2.6
        cfg = configs.load('configs/digits.py', {'train_cfg.max_epochs': 13, 'custom_hooks': []})
        cfg.resume, cfg.load_from = True, 'work_dirs/digits/epoch_12.pth'
        configs.build_runner(cfg).train()

    log = shell.call(stock)
    assert 'resumed epoch: 12, iter: 24' in log and 'Saving checkpoint at 13 epochs' in log


@pytest.mark.long
def test_new_runs_from_a_checkpoint_leave_the_first_run_alone(shell):
    before = shell.files('digits')
    assert 'Resuming' in shell.run('Branch from a checkpoint')
    shell.run('Try other seeds from one checkpoint')
    assert 'Resuming' not in shell.run('Fine-tune')
    shell.run('Publish weights')
    assert shell.files('digits') == before
    runs = ('digits', 'low_rate', 'seed_1', 'seed_2', 'tuned')
    assert not any(same(shell.weights(one), shell.weights(other))
                   for one in runs for other in runs if one < other)
    published = torch.load(shell.folder / 'digits.pth')
    assert list(published) == ['state_dict']
    assert same(published['state_dict'], shell.weights('digits'))


@pytest.mark.long
def test_a_sweep_can_be_run_again(tmp_path):
    shell = Shell(tmp_path)
    assert len(re.findall(r'^\S*0\.0+1 +finished', shell.run('Sweep'), re.M)) == 2
    before = shell.files('sweep/0.01')
    shell.run('Sweep')
    assert shell.files('sweep/0.01') == before
