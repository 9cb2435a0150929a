"""Each page's shell blocks, from top to bottom. test_slurm.py has the one that needs Slurm."""
import os
import shutil
import subprocess

import pytest

from harness import manual
from harness.jobs import free_port

# .ci/run calls these, and test_installation.py installs.
ELSEWHERE = ('make ', 'pip install ', 'sbatch ')


def script(page):
    if page.name == 'everyday-jobs.md':
        return ''  # test_everyday_jobs.py has it
    return ''.join(block for block in manual.blocks(page, 'bash')
                   if not block.startswith(ELSEWHERE))


@pytest.mark.parametrize('page', filter(script, manual.PAGES), ids=lambda page: page.name)
def test_the_commands_of_a_page_run(tmp_path, page):
    env = {**os.environ, **manual.as_checkout(tmp_path), 'PORT': str(free_port())}
    done = subprocess.run(['bash', '-e', '-c', script(page)], cwd=tmp_path, env=env, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=600)
    assert done.returncode == 0, done.stdout[-5000:]


# mmdet3d's dist_train.sh needs a GPU only for its model, so the project here is the toy.
WRITE_CONFIG = '''
import sys
from harness.project import Project
net, dataset = sys.argv[1:]
project = Project('toy', net=f'harness.planted.{net}', dataset=f'harness.{dataset}',
                  hooks=[dict(type='AutoResumeHook'), dict(type='GradChecker')])
with open('configs/bev.py', 'w') as config:
    print(project.config.read_text(), "work_dir = 'work_dirs/bev'", sep='', file=config)
'''


def test_the_commands_for_a_project_with_its_own_scripts_run(stack):
    legacy = stack('legacy')
    for name in ('bin', 'configs', 'tools'):
        (legacy.folder / name).mkdir()
    shutil.copy(legacy.tool('mmdet3d', 'dist_train.sh'), legacy.folder / 'tools')
    (legacy.folder / 'tools/train.py').write_text(
        'from harness.project import train_as_mmdet_does\ntrain_as_mmdet_does()\n')
    (legacy.folder / 'bin/mm-trainhooks').write_text(
        '#!/bin/sh\nexec python -m mm_trainhooks "$@"\n')
    (legacy.folder / 'bin/mm-trainhooks').chmod(0o755)
    env = dict(PATH=f'{legacy.folder}/bin:{legacy.python.parent}:{os.environ["PATH"]}',
               PYTHONPATH=f'{legacy.root}:{legacy.root}/tests', PORT=str(free_port()),
               TEST_STACK='legacy', TOY_TRACE=os.devnull)

    def shell(line):
        return legacy.run('-c', 'import os, sys; os.execlp("bash", "bash", "-c", sys.argv[1])',
                          line, **env)

    one_rank, two_ranks, replay = manual.blocks(
        manual.ROOT / 'docs/replay-and-verify.md', 'text')[-1].splitlines()
    legacy.run('-c', WRITE_CONFIG, 'WithStem', 'toy.Samples', **env)
    assert 'bev.py resumes exactly' in shell(one_rank)
    assert 'bev.py resumes exactly' in shell(two_ranks)
    assert not (legacy.folder / 'work_dirs').exists()

    legacy.run('-c', WRITE_CONFIG, 'LogOfNegative', 'planted.Marked', **env)
    legacy.run('tools/train.py', 'configs/bev.py', expect=1, **env)
    assert 'The forward pass made a NaN in net.stem (Stem).' in shell(replay)
