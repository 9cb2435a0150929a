import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import planted  # noqa: F401 - registers Diary
from harness.project import Project, fork_trials
from mm_trainhooks import cli
from mm_trainhooks.timing.report.history import History

CONFIGS = Path(__file__).parents[2] / 'configs'


@pytest.mark.slow
def test_a_config_is_profiled_and_leaves_no_other_trace(tmp_path):
    pytest.importorskip('sklearn')
    pytest.importorskip('mmcv.transforms')
    done = subprocess.run(
        [sys.executable, '-m', 'mm_trainhooks', 'profile', CONFIGS / 'digits.py', '--cfg-options',
         'train_dataloader.batch_size=128', 'default_hooks.checkpoint.interval=1',
         'default_hooks.checkpoint.out_dir=real', 'work_dir=real', 'resume=True'],
        cwd=tmp_path, env={**os.environ, 'TMPDIR': str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for text in ('of each step', '20 steps timed', 'RandomChoiceResize', 'aten::'):
        assert text in done.stdout
    scratch, = tmp_path.glob('mm_trainhooks-profile-*')
    assert (scratch / 'report.html').exists() and list(scratch.glob('profile/*/*.pt.trace.json'))
    assert not (tmp_path / 'real').exists() and not list(scratch.rglob('*.pth'))


def test_hooks_write_elsewhere_and_the_workers_lead_is_not_timed(tmp_path, monkeypatch):
    fork_trials(monkeypatch)
    project = Project(tmp_path, workers=1, loop='iter', epochs=4,
                      hooks=[dict(type='Diary', file=str(tmp_path / 'work/diary.txt'))])
    scratch = tmp_path / 'scratch'
    assert cli.main(['profile', str(project.config), '--work-dir', str(scratch)]) == 0
    assert not (project.work_dir / 'diary.txt').exists()
    assert (scratch / 'outputs/diary.txt').exists()
    history = History(scratch)
    assert (history.points[0]['first'], history.launch['steps']) == (15, 20)


def test_mistakes_are_explained(tmp_path, capsys):
    (tmp_path / 'old.py').write_text('total_epochs = 3')
    for arguments, message in (
            ([tmp_path / 'none'], 'there is no config file or work dir'),
            ([CONFIGS.parent / 'LICENSE'], 'neither a config file nor a work dir'),
            ([tmp_path], 'has no status.json'),
            ([tmp_path, '--timeout', 'soon'], "--timeout='soon' is not a duration"),
            ([tmp_path, '--cfg-options', 'a=1'], 'go with a config'),
            ([tmp_path / 'old.py'], 'as in: -- python tools/train.py')):
        assert cli.main(['profile', *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
