"""Profile a few steps of a config, or the next steps of a running job, and report on them."""
from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from ..base import arguments
from ..base.arguments import UsageError
from ..stopping.requests import Request
from ..timing import records
from . import report
from .scratch import add_trial_arguments, training_command
from .work_dir import ask, empty_folder, read_status

_POLL_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('target', type=Path, metavar='CONFIG|WORK_DIR')
    parser.add_argument('--work-dir', type=Path,
                        help='for a config: an empty folder to run in; a temporary one by default')
    parser.add_argument('--timeout', default='15m',
                        help='for a running job: how long to wait for its profile (default: 15m)')
    add_trial_arguments(parser)


def _scratch_folder(given: Path | None) -> Path:
    if given is None:
        return Path(tempfile.mkdtemp(prefix='mm_trainhooks-profile-'))
    return empty_folder('--work-dir', given)


def _profile(work_dir: Path) -> dict[str, Any]:
    """Returns the last profile, or an empty one. The report says why a file cannot be used."""
    try:
        return records.read(records.profile_path(work_dir))
    except (ValueError, OSError):
        return {}


def _profile_config(args: argparse.Namespace) -> Path:
    if args.target.suffix not in ('.py', '.json', '.yaml', '.yml'):
        raise UsageError(f'{args.target} is neither a config file nor a work dir')
    command = training_command(args.target, args)
    work_dir = _scratch_folder(args.work_dir)
    with tempfile.TemporaryDirectory(prefix='mm_trainhooks-plan-') as folder:
        command.launch(Path(folder), 'profile', interactive=True, work_dir=str(work_dir.absolute()))
    print()
    return work_dir


def _profile_job(args: argparse.Namespace) -> Path:
    work_dir = args.target
    if args.cfg_options or args.work_dir or args.command:
        raise UsageError('--cfg-options, --work-dir and a command go with a config, not with a '
                         'running job')
    try:
        timeout = arguments.duration('--timeout', args.timeout)
    except ValueError as error:
        raise UsageError(error) from None
    before = _profile(work_dir)
    launch = ask(work_dir, Request.PROFILE)
    print('Waiting for the job to time and profile its next steps ...\n', flush=True)
    deadline = time.monotonic() + timeout
    while True:
        status = read_status(work_dir)
        if _profile(work_dir) not in (before, {}):
            return work_dir
        if status['state'] != 'running' or status['launch_id'] != launch:
            raise UsageError('the job ended before it had profiled a step')
        if time.monotonic() > deadline:
            raise UsageError(
                f'there is no profile after {arguments.describe_duration(timeout)}. The job needs '
                'AutoResumeHook for this. If it has that, it may be slow or validating: run '
                f'mm-trainhooks report {work_dir} later')
        time.sleep(_POLL_SECONDS)


def run(args: argparse.Namespace) -> int:
    if not args.target.exists():
        raise UsageError(f'there is no config file or work dir at {args.target}')
    work_dir = _profile_job(args) if args.target.is_dir() else _profile_config(args)
    profile = _profile(work_dir)
    report.show(work_dir, since_request=True)
    for trace in profile.get('traces', ()):
        print(f'Traces: {work_dir / trace}')
    if 'error' in profile:
        raise UsageError(f"torch's profiler failed: {profile['error']}")
    return 0
