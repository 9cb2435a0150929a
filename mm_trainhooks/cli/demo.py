"""Train on handwritten digits twice, once with a SIGTERM halfway, and compare the weights."""
from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from .. import stacks
from ..base.arguments import UsageError
from ..stopping import status

CONFIG = Path(__file__).parent.parent / 'configs' / 'digits.py'
_SIGNAL_AT = re.compile(r'Epoch\(train\) +\[4\]\[ *10/')
_SUSPENDED = 75


class _Result(NamedTuple):
    iterations: int
    accuracy: float
    weights: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', nargs='?', type=Path,
                        help='an empty folder to keep both runs in; by default they are deleted')


def _train(work_dir: Path, interrupt: bool = False) -> None:
    env = {name: value for name, value in os.environ.items()
           if not name.startswith(('SLURM_', 'SUBMIT_SCRIPTS'))}  # never requeue a job around us
    env.update(CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1', PYTHONUNBUFFERED='1')
    command = [sys.executable, '-m', 'mm_trainhooks', 'train', str(CONFIG),
               '--work-dir', str(work_dir)]
    lines = []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                          text=True, errors='replace') as job:
        for line in job.stdout or ():
            lines.append(line)
            if interrupt and _SIGNAL_AT.search(line):
                job.send_signal(signal.SIGTERM)
            said = re.search(r'(Suspended|Resuming) at iteration \d+ \(.*?\)', line)
            if said:
                print(f'  {said[0]}', flush=True)
    if job.returncode != (_SUSPENDED if interrupt else 0):
        raise UsageError(f'training exited with {job.returncode}:\n{"".join(lines[-30:])}')


def _result(work_dir: Path) -> _Result:
    from ..checkpoints import reading

    final = status.read(work_dir)
    checkpoint = reading.read(work_dir / final['checkpoint'], {})
    digest = hashlib.sha256()
    for tensor in checkpoint['state_dict'].values():
        digest.update(tensor.numpy().tobytes())
    accuracy = checkpoint['message_hub']['log_scalars']['val/digits/accuracy']['values'][-1]
    return _Result(final['iter'], float(accuracy), digest.hexdigest()[:16])


def _compare(folder: Path) -> int:
    print('Training straight through ...', flush=True)
    _train(folder / 'straight')
    print('Training again, with a SIGTERM in the middle of an epoch ...', flush=True)
    _train(folder / 'interrupted', interrupt=True)
    print('Running the same command once more ...', flush=True)
    _train(folder / 'interrupted')
    straight, interrupted = _result(folder / 'straight'), _result(folder / 'interrupted')
    print(f'\n{"":<20}{"straight":<20}interrupted')
    for label, form, values in zip(('iterations', 'held-out accuracy', 'weights (SHA-256)'),
                                   ('{}', '{:.2f}%', '{}'), zip(straight, interrupted)):
        print(f'{label:<20}{form.format(values[0]):<20}{form.format(values[1])}')
    print('\nIdentical, to the bit.' if straight == interrupted else '\nThe runs DIFFER.')
    return int(straight != interrupted)


def run(args: argparse.Namespace) -> int:
    if stacks.has_legacy() or not all(map(importlib.util.find_spec,
                                          ('torch', 'mmengine', 'mmcv', 'sklearn'))):
        raise UsageError('the demo needs torch, MMEngine, mmcv 2 and scikit-learn. In a fresh '
                         'environment, install this package with its extra: pip install ".[demo]"')
    if args.work_dir is None:
        with tempfile.TemporaryDirectory(prefix='mm_trainhooks-demo-') as folder:
            return _compare(Path(folder))
    if args.work_dir.exists() and (args.work_dir.is_file() or any(args.work_dir.iterdir())):
        raise UsageError(f'{args.work_dir} is not an empty folder')
    return _compare(args.work_dir)
