"""Run a failed step again, and name the module or the sample that it fails in.

Exits with 0 if the failure recurs, 1 if it does not, and 2 if the step could not be run. The
run's config is Python, and this runs it.
"""
from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

from ..base.arguments import UsageError
from ..base.text import name_some
from ..checkpoints import config_diff
from ..run import ResumeError
from .scratch import add_trial_arguments, training_command

_DEBUG_NAME = re.compile(r'debug_ep\d+(_rank\d+)?\.pth')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', type=Path, metavar='WORK_DIR',
                        help='a work dir, for its latest failure, or one debug_ep*.pth')
    parser.add_argument('--pdb', action='store_true', help='stop in the debugger at the fault')
    add_trial_arguments(parser)


def _latest_failure(work_dir: Path) -> list[Path]:
    """Each rank's file, from the first that was written: the others often just followed."""
    paths = sorted((path for path in work_dir.iterdir() if _DEBUG_NAME.fullmatch(path.name)),
                   key=lambda path: path.stat().st_mtime)
    if not paths:
        raise UsageError(f'{work_dir} has no debug_ep*.pth. A run with AutoResumeHook or '
                         'GradChecker writes one when a step raises.')
    last = _meta(paths[-1])

    def belongs(path: Path) -> bool:
        try:
            meta = _meta(path)
        except (UsageError, ResumeError):
            return False
        # When one rank raises in a hook, its peers fail an iteration later.
        return abs(meta['iter'] - last['iter']) <= 1 and _config_text(meta) == _config_text(last)

    return list(filter(belongs, paths))


def _meta(path: Path) -> dict[str, Any]:
    from ..checkpoints import format, reading

    meta = reading.read_meta(path)
    stamp = format.ResumeMeta.of(meta, path)
    if stamp is None or stamp.writer:
        raise UsageError(f'{path} is not the record of a failed step; give a debug_ep*.pth that '
                         'mm_trainhooks wrote, or its work dir')
    return meta


def _config_text(meta: dict[str, Any]) -> str:
    return meta.get('cfg') or meta.get('config') or ''


def _sets_model(text: str) -> bool:
    return any(key.partition('.')[0] == 'model' for key in config_diff.flatten(text))


def _config_of(path: Path, text: str, scratch: Path) -> Path:
    """A file that the user can read is preferred to text hidden in a checkpoint."""
    dumps = {dump: dump.read_text('utf-8', 'replace') for dump in sorted(path.parent.glob('*.py'))}
    changes = {dump: config_diff.changes(text, content) for dump, content in dumps.items()
               if _sets_model(content) and '__main__' not in content}
    if changes:
        dump = min(changes, key=lambda dump: len(changes[dump]))
        print(f'Config: {dump}')
        if changes[dump]:
            print(f"It differs from the failed run's in {name_some(changes[dump])}.")
        return dump
    if not _sets_model(text):
        raise UsageError(f'there is no config in {path} or beside it; give the training command '
                         'after --')
    print(f'Config: the text stored in {path}, since there is no config file beside it.')
    (scratch / 'stored_config.py').write_text(text, 'utf-8')
    return scratch / 'stored_config.py'


def run(args: argparse.Namespace) -> int:
    from ..checkpoints import format
    from ..trials.launch import config_named_by

    if not args.path.exists():
        raise UsageError(f'{args.path} does not exist; give a work dir or a debug_ep*.pth')
    paths = _latest_failure(args.path) if args.path.is_dir() else [args.path]
    meta = _meta(paths[0])
    latest = paths[0].parent / format.LATEST_LINK
    with tempfile.TemporaryDirectory(prefix='mm_trainhooks-replay-') as folder:
        scratch = Path(folder)
        config = (config_named_by(args.command) if args.command
                  else _config_of(paths[0], _config_text(meta), scratch))
        command = training_command(config, args)
        command.real_work_dirs.append(str(paths[0].parent))
        print('Building the model and the dataset ...', flush=True)
        outcome = command.launch(
            scratch / 'replay', 'replay', interactive=args.pdb, pdb=args.pdb, seed=meta['seed'],
            files=[str(path.absolute()) for path in paths],
            checkpoint=str(latest.absolute()) if latest.exists() else None)
    for line in outcome['lines']:
        print(line)
    return 0 if outcome['recurs'] else 1
