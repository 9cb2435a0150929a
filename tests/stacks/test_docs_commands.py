"""Each page's shell blocks, from top to bottom. test_slurm.py has the one that needs Slurm."""
import os
import subprocess

import pytest

from harness import manual
from harness.jobs import free_port

# .ci/run calls these, and test_installation.py installs.
ELSEWHERE = ('make ', 'pip install ', 'sbatch ')


def script(page):
    return ''.join(block for block in manual.blocks(page, 'bash')
                   if not block.startswith(ELSEWHERE))


@pytest.mark.parametrize('page', filter(script, manual.PAGES), ids=lambda page: page.name)
def test_the_commands_of_a_page_run(tmp_path, page):
    env = {**os.environ, **manual.as_checkout(tmp_path), 'PORT': str(free_port())}
    done = subprocess.run(['bash', '-e', '-c', script(page)], cwd=tmp_path, env=env, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=600)
    assert done.returncode == 0, done.stdout[-5000:]
