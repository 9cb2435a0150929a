"""Ask a running job to save and exit. Works from any machine that sees the work dir."""
from __future__ import annotations

import argparse
from pathlib import Path

from ..stopping.requests import Request
from .work_dir import ask, read_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('--cancel', action='store_true',
                        help='end training for good, with its closing hooks')


def run(args: argparse.Namespace) -> int:
    training = read_status(args.work_dir)['state'] == 'running'
    ask(args.work_dir, Request.CANCEL if args.cancel else Request.PAUSE)
    if args.cancel:
        print('The job will end training '
              + ('after its current step.' if training else 'as soon as it has started.'))
    else:
        print('The job will save and exit after its current step, and will not be requeued.'
              if training else 'The job is not training yet. It will exit, and not start again.')
    return 0
