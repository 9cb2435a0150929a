"""Ask a running job to save and exit. Works from any machine that sees the work dir."""
from __future__ import annotations

import argparse
from pathlib import Path

from ..stopping.requests import Request
from .work_dir import ask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('--cancel', action='store_true',
                        help='end training for good, with its closing hooks')


def run(args: argparse.Namespace) -> int:
    ask(args.work_dir, Request.CANCEL if args.cancel else Request.PAUSE)
    print('The job will end training after its current step.' if args.cancel else
          'The job will save and exit after its current step, and will not be requeued.')
    return 0
