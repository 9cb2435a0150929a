"""`mm-trainhooks`. Each command is a module with `add_arguments(parser)` and `run(args)`.

Only the chosen one is imported, and it imports torch only once its `run` needs it. So every
`--help`, and each command that only reads files, works on a login node.
"""
from __future__ import annotations

import argparse
import ast
import importlib
import io
import sys
from pathlib import Path
from typing import Sequence

from .. import __version__
from ..base import streams
from ..base.arguments import UsageError
from ..base.patching import Patches
from ..checkpoints.lock import FolderInUseError
from ..run import ResumeError, UnsupportedError

COMMANDS = ('demo', 'run', 'train', 'verify', 'status', 'stop', 'replay', 'profile', 'report')


def _summary(name: str) -> str:
    source = Path(__file__).with_name(f'{name}.py').read_bytes()
    return (ast.get_docstring(ast.parse(source)) or '').partition('\n')[0]


def main(argv: Sequence[str] | None = None) -> int:
    patches = Patches()
    streams.outlive_reader(patches)  # as in `report | head`
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != 'utf-8':
        sys.stdout.reconfigure(errors='replace')  # a name may not fit the terminal's encoding
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    finally:
        sys.stdout.flush()
        patches.undo()


def _run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog='mm-trainhooks')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(dest='command_name', metavar='COMMAND', required=True)
    if words and words[0] in COMMANDS:
        module = importlib.import_module(f'{__name__}.{words[0]}')
        module.add_arguments(commands.add_parser(words[0], description=module.__doc__))
    else:
        for name in COMMANDS:
            commands.add_parser(name, help=_summary(name))
    args = parser.parse_args(words)
    try:
        return module.run(args)
    except (UsageError, ResumeError, UnsupportedError, FolderInUseError) as error:
        print(f'mm-trainhooks {args.command_name}: {error}', file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name not in ('torch', 'numpy'):
            raise
        print(f'mm-trainhooks {args.command_name}: this needs {error.name}, which {sys.executable} '
              'does not have. Run it in the environment that you train in.', file=sys.stderr)
        return 2
