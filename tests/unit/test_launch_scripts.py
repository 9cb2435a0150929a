"""What the scripts in tools/ pass on. Python and scontrol are stand-ins."""
import os
import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / 'tools'
KUBEFLOW = dict(PET_NNODES='2', PET_NODE_RANK='1', PET_MASTER_ADDR='pod', PET_MASTER_PORT='23456')


def output(script, *words, **env):
    return subprocess.check_output(['bash', TOOLS / script, *words], text=True,
                                   env={'PATH': os.environ['PATH'], **env}).split()


@pytest.mark.parametrize('env, wanted', [
    ({}, ['1', '0', '127.0.0.1', '29500']),
    (KUBEFLOW, ['2', '1', 'pod', '23456']),
    (dict(KUBEFLOW, NNODES='3', NODE_RANK='2', MASTER_ADDR='a', PORT='7'), ['3', '2', 'a', '7'])])
def test_torchrun_gets_the_nodes_from_the_user_or_from_kubeflow(env, wanted):
    words = output('dist_train.sh', 'config.py', '8', PYTHON='echo', **env)
    flags = dict(word.split('=') for word in words if '=' in word)
    assert [flags[f'--{name}']
            for name in ('nnodes', 'node_rank', 'master_addr', 'master_port')] == wanted


def test_the_batch_script_starts_where_users_may_not_look_at_nodes(tmp_path):
    for name, text in dict(scontrol='[ "$2" = hostnames ] && echo node1',
                           python='echo "$MASTER_ADDR"').items():
        (tmp_path / name).write_text(f'#!/bin/sh\n{text}\n')
        (tmp_path / name).chmod(0o755)
    assert output('train.sbatch', 'config.py', PATH=f'{tmp_path}:{os.environ["PATH"]}',
                  SLURM_JOB_ID='7', SLURM_JOB_NODELIST='node[1-2]') == ['node1']
