"""Real mmdet and mmdet3d, each in its own Python. A missing stack fails; nothing here skips."""
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from harness import toy
from mm_trainhooks.checkpoints import reading

ROOT = Path(__file__).parents[2]
PROJECT = Path(__file__).parent / 'project'
STACKS = Path(os.environ.get('STACKS') or Path.home() / '.cache/mm_trainhooks/stacks')


class Stack:
    """Runs commands with one stack's Python, in a folder that has data/."""

    project = PROJECT
    root = ROOT

    def __init__(self, name, folder):
        self.python = STACKS / name / 'bin/python'
        assert self.python.exists(), f'{self.python} is missing; run make test-stacks'
        self.folder = folder

    def tool(self, package, script='train.py'):
        """The package's own, unmodified."""
        return next(self.python.parents[1].glob(
            f'lib/python3.*/site-packages/{package}/.mim/tools/{script}'))

    def run(self, *arguments, expect=0, cwd=None, seconds=900, **env):
        env = {**os.environ, 'NUMBA_DISABLE_JIT': '1', 'CUDA_VISIBLE_DEVICES': '',
               'PYTHONPATH': f'{ROOT}{os.pathsep}{PROJECT}', **env}
        done = subprocess.run([self.python, *map(str, arguments)], cwd=cwd or self.folder, env=env,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                              start_new_session=True, timeout=seconds)
        assert done.returncode == expect, done.stdout[-8000:]
        return done.stdout

    def train(self, package, config, work_dir, *flags, stop_at=None):
        return self.run(self.tool(package), PROJECT / config, '--work-dir', work_dir, *flags,
                        expect=75 if stop_at else 0, STOP_AT=str(stop_at))

    @staticmethod
    def final(work_dir):
        return reading.read(work_dir / 'latest_iter.pth', {})

    def weights(self, work_dir):
        final = self.final(work_dir)
        assert all(tensor.isfinite().all() for tensor in final['state_dict'].values())
        return toy.digest([*final['state_dict'].values(),
                           *final.get('ema_state_dict', {}).values()])

    @staticmethod
    def iterations(work_dir):
        return list(map(int, (work_dir / 'iterations.txt').read_text().split()))


def _write_coco(folder):
    """24 pictures of a rectangle, some wide and some tall."""
    folder.mkdir()
    draw = np.random.RandomState(0)
    images, boxes = [], []
    for number in range(24):
        height, width = (96, 64) if draw.rand() < 0.4 else (64, 96)
        x, y, w, h = (int(n) for n in (*draw.randint(0, 20, 2), *draw.randint(25, 40, 2)))
        pixels = draw.randint(100, 150, (height, width, 3), 'uint8')
        pixels[y:y + h, x:x + w] = 255 * (number % 2)
        cv2.imwrite(str(folder / f'{number}.png'), pixels)
        images.append(dict(id=number, file_name=f'{number}.png', height=height, width=width))
        boxes.append(dict(id=number + 1, image_id=number, category_id=2 - number % 2, iscrowd=0,
                          bbox=[x, y, w, h], area=w * h))
    (folder / 'boxes.json').write_text(json.dumps(dict(
        info={}, images=images, annotations=boxes,
        categories=[dict(id=1, name='light'), dict(id=2, name='dark')])))


@pytest.fixture(scope='session')
def stack(tmp_path_factory):
    """`stack(name)`, for the names in make-envs."""
    return lambda name: Stack(name, tmp_path_factory.mktemp(name))


def _with_kitti(stack, flavour):
    stack.run(PROJECT / 'make_kitti.py', f'data/{flavour}', '--stack', flavour)
    return stack


@pytest.fixture(scope='session')
def det3d(stack):
    det3d = _with_kitti(stack('det3d'), 'modern')
    _write_coco(det3d.folder / 'data/coco')
    return det3d


@pytest.fixture(scope='session')
def legacy(stack):
    return _with_kitti(stack('legacy'), 'legacy')


@pytest.fixture(scope='session')
def wheel(tmp_path_factory):
    """Built from a source archive, so that it holds only what a release would."""
    folder, source = tmp_path_factory.mktemp('dist'), tmp_path_factory.mktemp('source') / 'copy'
    # setuptools stages the archive beside setup.py, and each xdist worker builds its own.
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(
        '.*', '__pycache__', '*.egg-info', 'build', 'dist', 'work_dirs'))
    subprocess.run([sys.executable, '-m', 'build', '--outdir', folder, source], check=True,
                   cwd=folder, stdout=subprocess.DEVNULL)
    return next(folder.glob('*.whl'))
