"""`mm-trainhooks`. Each command is a module with `add_arguments(parser)` and `run(args)`."""
from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

from .. import __version__
from ..base.arguments import UsageError
from ..checkpoints.lock import FolderInUseError
from ..run import ResumeError, UnsupportedError

COMMANDS = ('demo', 'train', 'verify', 'status', 'stop', 'replay', 'profile', 'report')


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog='mm-trainhooks')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(dest='command_name', metavar='COMMAND', required=True)
    for name in COMMANDS:
        module = importlib.import_module(f'{__name__}.{name}')
        summary = (module.__doc__ or '').partition('\n')[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (UsageError, ResumeError, UnsupportedError, FolderInUseError) as error:
        print(f'mm-trainhooks {args.command_name}: {error}', file=sys.stderr)
        return 2
