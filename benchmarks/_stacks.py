"""The environments with real mmdet3d, which `make stacks` builds."""
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / 'tests/stacks/project'
_STACKS = Path(os.environ.get('STACKS') or Path.home() / '.cache/mm_trainhooks/stacks')


def run(name, folder, *arguments, **env):
    """That environment's Python, in `folder`. Returns what it printed."""
    python = _STACKS / name / 'bin/python'
    if not python.exists():
        sys.exit(f'{python} is missing; run make stacks NAMES={name}')
    done = subprocess.run(
        [python, *map(str, arguments)], cwd=folder, capture_output=True, text=True,
        env={**os.environ, 'PYTHONPATH': f'{ROOT}{os.pathsep}{PROJECT}', 'OMP_NUM_THREADS': '1',
             'CUDA_VISIBLE_DEVICES': '', 'GLOO_SOCKET_IFNAME': 'lo', **env})
    if done.returncode:
        sys.exit(done.stdout[-4000:] + done.stderr[-4000:])
    return done.stdout
