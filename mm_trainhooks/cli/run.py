"""Run any training command with our hooks, and start it again until it is done.

Every MMEngine or MMCV runner that trains under the command gets the hooks. After a crash, a kill,
or a hang that HangWatchdogHook ends, the command starts again. Exits with the job's own status.
"""
from __future__ import annotations

import argparse
import re
from pathlib import Path

from ..base.arguments import UsageError
from ..launching import hook_list, on_exit
from ..launching.attempt import Signals
from ..launching.launcher import Launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hook_list.add_argument(parser)
    parser.add_argument('--work-dir', type=Path, metavar='DIR',
                        help='the work dir that the command will use, so that `status` and `stop` '
                             'work while it starts')
    parser.add_argument('--on-exit', metavar='COMMAND',
                        help='a shell command to run once at the end. It gets MM_TRAINHOOKS_STATE, '
                             'MM_TRAINHOOKS_REASON and MM_TRAINHOOKS_WORK_DIR in its environment')
    parser.add_argument('command', nargs='+', metavar='-- COMMAND',
                        help='the training command, as you would type it')


def run(args: argparse.Namespace) -> int:
    work_dir = args.work_dir and args.work_dir.expanduser().absolute()
    try:
        hooks = [hook for text in args.hooks for hook in hook_list.parse(text)]
        if not args.command[0]:
            raise UsageError(
                'the first word of the command is empty, as from a variable that is unset')
    except UsageError as error:  # a queued job may meet its typo at night
        if args.on_exit:
            signals = Signals()
            with signals.held():
                on_exit.run(args.on_exit, 'failed', str(error), str(work_dir or ''), signals)
        raise
    sets_variables = re.match(r'\w+=', args.command[0]) is not None  # a shell's syntax
    return Launcher(['env'] * sets_variables + args.command, hook_list.as_text(hooks),
                    work_dir, args.on_exit).run()
