"""What the commands that run a trial have in common."""
from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .. import stacks
from ..base.arguments import UsageError
from ..base.text import describe_error

if TYPE_CHECKING:
    from ..trials.launch import TrainingCommand


def add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--cfg-options', nargs='+', default=[], metavar='KEY=VALUE',
                        help='override settings of the config')
    # With nargs='*', argparse would find it empty as soon as a flag follows the first argument.
    parser.add_argument('command', nargs='+', default=[], metavar='-- COMMAND',
                        help="the project's own training command; MMCV 1.x needs it"
                        ).required = False


def is_legacy(config: Path) -> bool:
    if not stacks.has_engine():
        if not stacks.has_legacy():
            raise UsageError(stacks.NO_STACK)
        return True
    from ..stacks.engine import configs
    return configs.is_legacy(str(config))


def training_command(config: Path, args: argparse.Namespace) -> TrainingCommand:
    from ..trials.launch import TrainingCommand

    try:
        needs_command = not args.command and is_legacy(config)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f'{config} cannot be loaded: {describe_error(error)}') from None
    if needs_command:
        raise UsageError('on MMCV 1.x each project has a training script of its own. Give its '
                         f'command at the end, as in: -- python tools/train.py {config}')
    return TrainingCommand(config, args.command, args.cfg_options)
