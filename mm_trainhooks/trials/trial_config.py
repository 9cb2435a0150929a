"""The config that a trial's training command gets in place of the user's.

The trial config is two lines of Python. Loading it, in the project's own process, loads the user's
config, points all that it writes at the scratch folder, and adds the hook that runs the trial.
"""
from __future__ import annotations

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import Any, Sequence

from ..base import hook_table
from ..base.arguments import UsageError
from ..base.hook_table import HOOKS
from ..data.seeding import reseed
from . import outputs
from .trial import Plan

_LOADER = 'mm_trainhooks.stacks.trials'
TRIAL_HOOK = 'MMTrainhooksTrial'
RESUME_HOOK = 'mm_trainhooks.AutoResumeHook'
# Hooks of the stack that would write beside the real run, need validation, or profile as well.
_NOT_IN_A_PROFILE = ('CheckpointHook', 'EarlyStoppingHook', 'ProfilerHook')


def write(plan: Plan) -> Path:
    path = Path(plan.folder, f'{Path(plan.config).stem}.py')
    # The import makes this a pure-Python config to MMEngine. Only those can hold classes.
    path.write_text('if False: from mmengine import config\n'
                    f"globals().update(__import__('{_LOADER}', fromlist=['settings'])"
                    f'.settings({ascii(plan.folder)}))\n')
    return path


def is_work_dir_flag(flag: str) -> bool:
    """argparse also takes any unambiguous beginning."""
    return len(flag) > len('--wor') and any(
        name.startswith(flag) for name in ('--work-dir', '--work_dir', '--workdir'))


def settings(plan: Plan, stack: Any) -> dict[str, Any]:
    """`stack` is the `trials` module of the stack that is loading the trial config."""
    _check_arguments(plan, sys.argv[1:])
    cfg = stack.load(plan, parse_options(plan.cfg_options, stack.DictAction))
    work_dirs = [*plan.real_work_dirs,
                 cfg.get('work_dir') or os.path.join('work_dirs', Path(plan.config).stem)]
    outputs.redirect(cfg, plan.work_dir, work_dirs)
    stack.isolate(cfg, plan)
    cfg['custom_hooks'] = _hooks(cfg, plan)
    stack.register(plan.task)
    # A run without a seed draws one from these. It thereby gets the same in each trial, and
    # another in the launch that resumes, as it would in earnest.
    reseed(plan.details.get('launch_key', ''))
    return cfg


def _check_arguments(plan: Plan, words: Sequence[str]) -> None:
    """A shell script may have added a work dir. Trainers write there before any hook exists."""
    for word, following in itertools.zip_longest(words, words[1:], fillvalue=''):
        flag, equals, value = word.partition('=')
        value = value if equals else following
        if (is_work_dir_flag(flag) or (flag == 'work_dir' and equals)) and not plan.holds(value):
            plan.refuse(f'the training command sets the work dir to {value} by itself; give the '
                        'python or torchrun command that it runs')


def parse_options(words: Sequence[str], action: Any) -> dict[str, Any]:
    """Reads the words of `--cfg-options` with the stack's `DictAction`."""
    for word in words:
        if '=' not in word:
            raise UsageError(f'--cfg-options {word!r} is not KEY=VALUE; try load_from=None')
    parser = argparse.ArgumentParser()
    parser.add_argument('options', nargs='*', action=action)
    return parser.parse_args(words).options or {}


def _name(entry: dict[str, Any]) -> str:
    kind = entry.get('type')
    return kind.__name__ if isinstance(kind, type) else str(kind).rpartition('.')[2]


def _is_kept(name: str, task: str) -> bool:
    if name in HOOKS:
        return task in HOOKS[name].trials
    # A project's subclass of a hook usually has a name that ends like that hook's.
    return task != 'profile' or not name.endswith((*_NOT_IN_A_PROFILE, *(
        ours for ours, row in HOOKS.items() if task not in row.trials)))


def _hooks(cfg: dict[str, Any], plan: Plan) -> list[dict[str, Any]]:
    entries = list(cfg.get('custom_hooks') or ())
    entries += [{'type': f'mm_trainhooks.{name}'}
                for name in hook_table.implied([(_name(entry), entry) for entry in entries])]
    names = set(map(_name, entries))
    kept = [entry for entry in entries if _is_kept(_name(entry), plan.task)]
    trial: dict[str, Any] = {'type': TRIAL_HOOK, 'folder': plan.folder}
    if plan.task != 'verify':
        return [{**trial, 'probed': bool(names & {'GradChecker', 'IterationTimer'})}, *kept]
    own = next((dict(entry) for entry in entries if _name(entry) == 'AutoResumeHook'), {})
    had_hook = any(HOOKS[name].resumes for name in names & HOOKS.keys())
    return [{**trial, 'compiled': bool(cfg.get('compile')), 'had_hook': had_hook},
            {'type': RESUME_HOOK, 'save_every': None, 'exit_code': 0,
             **{key: own[key] for key in ('exact', 'carry', 'forget') if key in own}},
            *kept]
