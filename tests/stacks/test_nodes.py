"""Two nodes as network namespaces, and a disk that really fills. Needs root and iproute2."""
import os
import subprocess
import sys
import uuid

import pytest

from harness import Job
from mm_trainhooks.cli.work_dir import read_status

# NCCL cannot be had, so the job's own group is a gloo one that is told its interface.
RANK = '''
import datetime, os, socket
import torch.distributed as dist
from mm_trainhooks.base.ranks import Ranks

def attempt(name, open_group):
    try:
        print(name, open_group())
    except RuntimeError as error:
        print(name, 'failed:', error)

def stock():
    dist.barrier(dist.new_group(backend='gloo', timeout=datetime.timedelta(seconds=3)))

def ours():
    return Ranks().all_gather(dist.get_rank())

os.environ['GLOO_SOCKET_IFNAME'] = 'fabric'
dist.init_process_group('gloo', 'tcp://10.77.0.1:29500', rank=int(os.environ['RANK']), world_size=2)
del os.environ['GLOO_SOCKET_IFNAME']
for master in ('10.77.0.1', 'node0', 'fd77::1'):
    os.environ['MASTER_ADDR'] = master
    attempt(master, ours)
print('left set:', os.environ.get('GLOO_SOCKET_IFNAME'))
attempt('stock', stock)
os.environ['GLOO_SOCKET_IFNAME'] = 'eth9'
attempt('wrong', ours)
'''


def sh(*words):
    subprocess.run(list(map(str, words)), check=True)


@pytest.fixture
def nodes():
    """Joined by `fabric` and by nothing else. `office` is an interface that leads nowhere."""
    names = [f'trainhooks-{uuid.uuid4().hex[:8]}-{number}' for number in range(2)]
    try:
        for name in names:
            sh('ip', 'netns', 'add', name)
        sh('ip', '-n', names[0], 'link', 'add', 'fabric', 'type', 'veth', 'peer', 'name', 'fabric',
           'netns', names[1])
        for number, name in enumerate(names, 1):
            sh('ip', '-n', name, 'link', 'add', 'office', 'type', 'veth', 'peer', 'name', 'wall')
            sh('ip', '-n', name, 'address', 'add', f'10.88.{number}.1/24', 'dev', 'office')
            sh('ip', '-n', name, 'address', 'add', f'10.77.0.{number}/24', 'dev', 'fabric')
            sh('ip', '-n', name, 'address', 'add', f'fd77::{number}/64', 'dev', 'fabric', 'nodad')
            for link in ('lo', 'office', 'fabric'):
                sh('ip', '-n', name, 'link', 'set', link, 'up')
        yield names
    finally:
        for name in names:
            subprocess.run(['ip', 'netns', 'delete', name])


def test_gloo_finds_the_other_node_though_host_names_mean_loopback(nodes, tmp_path):
    ranks = []
    for rank, node in enumerate(nodes):
        hosts = tmp_path / f'hosts{rank}'  # as Debian writes it: a node's own name is 127.0.1.1
        hosts.write_text(f'127.0.0.1 localhost\n127.0.1.1 node{rank}\n'
                         f'10.77.0.{2 - rank} node{1 - rank}\n')
        ranks.append(subprocess.Popen(
            ['ip', 'netns', 'exec', node, 'unshare', '--uts', '--mount', 'sh', '-c',
             'mount --bind "$1" /etc/hosts && hostname "$2" && exec "$3" -c "$4"', 'sh', hosts,
             f'node{rank}', sys.executable, RANK],
            env={**os.environ, 'RANK': str(rank)}, stdout=subprocess.PIPE, text=True))
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for output in outputs:
        for line in ('10.77.0.1 [0, 1]', 'node0 [0, 1]', 'fd77::1 [0, 1]', 'left set: None',
                     'stock failed', 'using GLOO_SOCKET_IFNAME=eth9. On every node, set GLOO'):
            assert line in output, output


@pytest.fixture
def job_on_a_small_disk(tmp_path, loop):
    job = Job(tmp_path, loop=loop)
    job.work_dir.mkdir()
    sh('mount', '-t', 'tmpfs', '-o', 'size=8m', 'tmpfs', job.work_dir)
    yield job
    sh('umount', '--lazy', job.work_dir)


def test_a_disk_that_stays_full_is_named_as_the_cause(job_on_a_small_disk):
    job = job_on_a_small_disk
    ballast = job.work_dir / 'ballast'

    def fill(runner):
        with open(ballast, 'ab', buffering=0) as file, pytest.raises(OSError, match='No space'):
            while True:
                file.write(bytes(4096))

    job.launch(at=dict.fromkeys(range(15, 37), fill), expect=1)
    assert job.status['state'] == 'failed'
    assert 'the disk that holds the work dir is full' in job.status['reason']
    ballast.unlink()

    job.launch(at={14: lambda runner: (fill(runner), os._exit(9))}, expect=9)
    assert read_status(job.work_dir)['reason'] == (
        'the process is gone; the disk that holds the work dir is full')
    ballast.unlink()

    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)
