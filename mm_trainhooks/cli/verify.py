"""Check that a config resumes exactly, with a few short runs in a scratch folder.

Exits with 0 if it does, 1 if something differs or is lost, and 2 if the runs could not be
made.
"""
from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from ..base.arguments import UsageError
from .scratch import add_trial_arguments, training_command
from .work_dir import empty_folder

_FEWEST_ITERATIONS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', type=Path)
    parser.add_argument('--iters', type=int, default=20, metavar='N',
                        help='iterations from the start, and again in the last epoch, with a '
                             'stop halfway (default: 20)')
    parser.add_argument('--keep', type=Path, metavar='FOLDER',
                        help='an empty folder to keep the runs in; by default they are deleted')
    parser.add_argument('--allow-noise', action='store_true',
                        help='exit with 0 if only kernels that are not deterministic make the '
                             'runs differ')
    add_trial_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ..trials.verify.verdict import verify  # which imports torch, as --help must not

    if not args.config.is_file():
        raise UsageError(f'there is no config file at {args.config}')
    if args.iters < _FEWEST_ITERATIONS:
        raise UsageError(f'--iters {args.iters} leaves no room for a stop; give '
                         f'{_FEWEST_ITERATIONS} or more')
    command = training_command(args.config, args)
    if args.keep is None:
        with tempfile.TemporaryDirectory(prefix='mm_trainhooks-verify-') as folder:
            return verify(command, args.iters, Path(folder), args.allow_noise)
    return verify(command, args.iters, empty_folder('--keep', args.keep), args.allow_noise)
