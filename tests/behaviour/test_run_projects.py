"""`mm-trainhooks run` around real interpreters: a script that ignores `custom_hooks`, and one that
also has its own copy of MMCV."""
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness import Job
from harness.actions import dawdle
from harness.jobs import free_port, wait_for

pytestmark = pytest.mark.slow
VENDORED = Path(__file__).parents[1] / 'harness/vendored'


class Shell:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / 'output.log'
        (folder / 'config.py').write_text('epochs = 3\n')

    def start(self, *words):
        with self.log.open('w') as log:
            return subprocess.Popen([sys.executable, '-m', 'mm_trainhooks', *map(str, words)],
                                    cwd=self.folder, stdout=log, stderr=log, start_new_session=True,
                                    env={**os.environ, 'XDG_STATE_HOME': str(self.folder)})

    def __call__(self, *words, expect=0, term_when=None):
        process = self.start(*words)
        try:
            if term_when:
                wait_for(lambda: process.poll() is not None or term_when(), 300)
                process.send_signal(signal.SIGTERM)
            assert process.wait(400) == expect, self.log.read_text()[-6000:]
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        return self.log.read_text()

    def cue(self, iteration, action):
        """Returns a test of whether the job has come to it."""
        path = self.folder / f'cue_{iteration}'
        path.write_text(action)
        return lambda: not path.exists()

    def weights(self, work_dir):
        return (self.folder / work_dir / 'weights.txt').read_text()

    def dist_train(self, *words):
        """As projects write it: no `exec`, no `pipefail`, and so always exit status 0."""
        script = self.folder / 'dist_train.sh'
        script.write_text(
            f'PYTHONPATH=.:$PYTHONPATH {shlex.quote(sys.executable)} -m torch.distributed.run '
            f'--nproc_per_node=2 --master_addr=127.0.0.1 --master_port={free_port()} "$@" 2>&1 '
            '| tee train.log\n')
        return ['bash', script, *words]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.mark.parametrize('ranks', [1, 2])
def test_a_script_that_ignores_custom_hooks(shell, tmp_path, ranks):
    def command(**changes):
        words = job.command(**changes)
        return ['run', '--', *(shell.dist_train(*words) if ranks > 1 else [sys.executable, *words])]

    job = Job(tmp_path, hooks=[], ranks=ranks, samples=48 * ranks)
    shell(*command(at=dict.fromkeys(range(37), dawdle)), expect=75,
          term_when=lambda: len(job.steps) > 2)
    assert 'Resuming at iteration' in shell(*command())
    job.assert_same_as_uninterrupted(hooks=[dict(type='AutoResumeHook')])


def test_a_vendored_mmcv_on_two_ranks_is_stopped_killed_and_hung(shell):
    def command(work_dir):
        return ['run', '--hooks', 'AutoResumeHook(save_every=2)', 'HangWatchdogHook(timeout=8)',
                'GradChecker', '--',
                *shell.dist_train(VENDORED / 'train.py', 'config.py', '--work-dir', work_dir)]

    shell(*command('straight'))
    shell(*command('work'), expect=75, term_when=shell.cue(3, 'wait'))
    shell.cue(10, 'kill')
    shell.cue(15, 'hang')
    causes = [line for line in shell(*command('work')).splitlines()
              if 'starting the command again' in line]
    assert len(causes) >= 2 and 'no progress for 8s' in causes[-1]
    assert shell.weights('work') == shell.weights('straight')


def test_a_vendored_mmcv_loads_weights_safely_and_resumes(shell, tmp_path):
    weights = {'0.weight': torch.eye(8, 4) / 4, '0.bias': torch.zeros(8),
               '2.weight': torch.zeros(1, 8), '2.bias': torch.zeros(1)}
    torch.save(dict(state_dict=weights, meta=dict(unsafe=Path('x'))), tmp_path / 'initial.pth')
    (tmp_path / 'config.py').write_text("epochs = 3\nload_from = 'initial.pth'\n")
    command = ['run', '--', sys.executable, VENDORED / 'train.py', 'config.py']
    shell(*command, expect=75, term_when=shell.cue(17, 'wait'))
    stopped, = (tmp_path / 'runs').iterdir()
    said = shell(*command)
    assert f'nothing will resume: this command last trained in {stopped}' in said
    straight, = set((tmp_path / 'runs').iterdir()) - {stopped}
    assert 'Resuming at iteration 17' in shell(*command, '--work-dir', stopped)
    assert shell.weights(stopped) == shell.weights(straight)


def test_a_script_that_ignores_custom_hooks_is_profiled(shell, tmp_path):
    output = shell('profile', 'config.py', '--work-dir', 'scratch', '--', sys.executable,
                   VENDORED / 'train.py', 'config.py', '--work-dir', 'real')
    assert '20 steps timed' in output and not (tmp_path / 'real').exists()


def test_a_copy_that_cannot_be_followed_is_refused(shell, tmp_path):
    project = shutil.copytree(VENDORED, tmp_path / 'project')
    runners = project / 'mmcv/runner/runners.py'
    runners.write_text(runners.read_text().replace('run_iter', 'one_step'))
    said = shell('run', '--', sys.executable, project / 'train.py', 'config.py', expect=1)
    assert f'cannot follow the copy of MMCV at {project}' in said
    assert 'its EpochBasedRunner has no run_iter' in said and 'ImportError' not in said
