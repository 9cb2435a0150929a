"""Run any training command with our hooks, and start it again until it is done.

Every MMEngine or MMCV runner that trains under the command gets the hooks. After a crash, a kill,
or a hang that HangWatchdogHook ends, the command starts again. Exits with the job's own status.
"""
from __future__ import annotations

import argparse
import re
from pathlib import Path

from ..base.arguments import UsageError
from ..launching import hook_list
from ..launching.launcher import Launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hook_list.add_argument(parser)
    parser.add_argument('--work-dir', type=Path, metavar='DIR',
                        help='the work dir that the command will use, so that `status` and `stop` '
                             'work while it starts')
    parser.add_argument('command', nargs='+', metavar='-- COMMAND',
                        help='the training command, as you would type it')


def run(args: argparse.Namespace) -> int:
    hooks = [hook for text in args.hooks for hook in hook_list.parse(text)]
    if not args.command[0]:
        raise UsageError('the first word of the command is empty, as from a variable that is unset')
    sets_variables = re.match(r'\w+=', args.command[0]) is not None  # a shell's syntax
    return Launcher(['env'] * sets_variables + args.command, hook_list.as_text(hooks),
                    args.work_dir and args.work_dir.expanduser().absolute()).run()
