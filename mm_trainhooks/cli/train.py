"""Train from an unedited MMEngine config, with our hooks appended to it.

Takes every flag of mmdet3d's tools/train.py.
"""
from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from .. import stacks
from ..base.arguments import UsageError
from ..launching import hook_list
from .scratch import is_legacy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config')
    parser.add_argument('--work-dir', help='for logs and checkpoints; work_dirs/CONFIG by default')
    hook_list.add_argument(parser)
    parser.add_argument('--resume', nargs='?', const='auto', metavar='PATH',
                        help='a checkpoint, or a folder for its newest; the work dir by default')
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument('--sync_bn', choices=['none', 'torch', 'mmcv'], default='none',
                        help='convert BatchNorm to this SyncBatchNorm')
    parser.add_argument('--auto-scale-lr', action='store_true',
                        help='scale the learning rate with the total batch size')
    parser.add_argument('--ceph', action='store_true', help="use mmdet3d's Ceph back end")
    parser.add_argument('--cfg-options', nargs='+', action='extend', metavar='KEY=VALUE',
                        help='override settings of the config')
    parser.add_argument('--launcher', choices=['none', 'pytorch', 'slurm', 'mpi'], default='none')
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0)


def _checked(text: str) -> list[tuple[str, dict[str, Any]]]:
    from ..hooks import PUBLIC, argument_names

    parsed = hook_list.parse(text)
    for name, arguments in parsed:
        try:
            argument_names.refuse_unknown(PUBLIC[name], arguments)
            PUBLIC[name](**arguments)  # fails now, and not after the model is built
        except (TypeError, ValueError) as error:
            raise UsageError(f'--hooks {text!r}: {error}') from None
    return parsed


def _advice_for_legacy(config: str, wanted: list[tuple[str, dict[str, Any]]]) -> str:
    entries = ', '.join(
        f"dict(type='mm_trainhooks.{name}'"
        + ''.join(f', {key}={value!r}' for key, value in arguments.items()) + ')'
        for name, arguments in wanted)
    script = next((folder / 'tools/train.py' for folder in Path(config).absolute().parents
                   if (folder / 'tools/train.py').is_file()
                   and not (folder / 'mm_trainhooks').is_dir()), None)
    flag = [] if wanted == [('AutoResumeHook', {})] else ['--hooks', hook_list.as_text(wanted)]
    command = ['mm-trainhooks', 'run', *flag, '--', 'python',
               os.path.relpath(script) if script else 'tools/train.py', config]
    return ('on MMCV 1.x each project has a training script of its own. Run it with the hooks:\n\n'
            f'    {shlex.join(command)}\n\n'
            f'Or add these two lines to {config}, or their entries to the lists that it has, and '
            'run the script as before:\n\n'
            "    custom_imports = dict(imports=['mm_trainhooks'])\n"
            f'    custom_hooks = [{entries}]')


def run(args: argparse.Namespace) -> int:
    if not os.path.isfile(args.config):
        raise UsageError(f'there is no config file at {args.config}')
    wanted = [hook for text in args.hooks for hook in _checked(text)]
    if is_legacy(Path(args.config)):
        raise UsageError(_advice_for_legacy(args.config, wanted))
    from ..stacks.engine import configs
    from ..trials.trial_config import parse_options

    stacks.register_all()
    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    options = parse_options(args.cfg_options or [], configs.DictAction)
    cfg = configs.load(args.config, options, args.work_dir)
    try:
        if args.ceph:
            cfg = configs.use_ceph(cfg)
        if args.amp:
            configs.use_amp(cfg)
        if args.auto_scale_lr:
            configs.scale_lr(cfg)
    except ValueError as error:
        raise UsageError(error) from None
    cfg.launcher = args.launcher
    if args.sync_bn != 'none':
        cfg.sync_bn = args.sync_bn
    configs.append_hooks(cfg, wanted)
    automatic = configs.resumes_itself(cfg)
    # The hook resumes unasked, and a bare --resume must not cost the first launch its load_from.
    if args.resume is not None and not (automatic and args.resume == 'auto'):
        cfg.resume, cfg.load_from = True, None if args.resume == 'auto' else args.resume
        if not automatic:
            configs.append_hooks(cfg, [('SamplerSkipIterationHook', {})])
    configs.build_runner(cfg).train()
    return 0
