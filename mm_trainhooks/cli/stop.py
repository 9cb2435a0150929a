"""Ask a running job to save and exit. Works from any machine that sees the work dir."""
from __future__ import annotations

import argparse
from pathlib import Path

from ..base.arguments import UsageError
from ..stopping import control
from ..stopping.requests import Request
from .work_dir import running_launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('--cancel', action='store_true',
                        help='end training for good, with its closing hooks')


def run(args: argparse.Namespace) -> int:
    launch = running_launch(args.work_dir)
    try:
        control.send(args.work_dir, Request.CANCEL if args.cancel else Request.PAUSE, launch)
    except OSError as error:
        raise UsageError(f'the request could not be written: {error}') from None
    print('The job will end training after its current step.' if args.cancel else
          'The job will save and exit after its current step, and will not be requeued.')
    return 0
