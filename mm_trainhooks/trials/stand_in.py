"""The config that a trial's training command gets in place of the user's.

The stand-in is two lines of Python. Loading it, in the project's own process, loads the user's
config, points all that it writes at the scratch folder, and adds the hook that runs the trial.
"""
from __future__ import annotations

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import Any, Sequence

from ..data.seeding import reseed
from . import outputs
from .trial import Plan

_LOADER = 'mm_trainhooks.stacks.trials'
TRIAL_HOOK = 'MMTrainhooksTrial'
RESUME_HOOK = 'mm_trainhooks.AutoResumeHook'
# The trial's own AutoResumeHook replaces two; the rest end runs or share memory with real jobs.
_NEVER_IN_A_TRIAL = {'AutoResumeHook', 'SamplerSkipIterationHook', 'HangWatchdogHook',
                     'RuntimeProfiler', 'RuntimeProfilerV2', 'DataCacheOperator', 'RecoveryHook'}
# These would resume from the real run, write beside it, need validation, or profile as well.
_NOT_IN_A_PROFILE = ('CheckpointHook', 'EarlyStoppingHook', 'ProfilerHook', 'AutoResumeHook',
                     'SamplerSkipIterationHook', 'CheckpointSaver', 'IterationTimer',
                     'RuntimeProfiler', 'RuntimeProfilerV2', 'RecoveryHook')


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


def settings(plan: Plan, stack: Any, our_hooks: set[str]) -> dict[str, Any]:
    """`stack` is the `trials` module of the stack that is loading the stand-in."""
    _check_arguments(plan, sys.argv[1:])
    cfg = stack.load(plan, _parse_options(plan.cfg_options, stack.DictAction))
    work_dirs = [*plan.real_work_dirs,
                 cfg.get('work_dir') or os.path.join('work_dirs', Path(plan.config).stem)]
    outputs.redirect(cfg, plan.work_dir, work_dirs)
    stack.isolate(cfg, plan)
    cfg['custom_hooks'] = _hooks(cfg, plan, our_hooks)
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


def _parse_options(words: Sequence[str], action: Any) -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    parser.add_argument('options', nargs='*', action=action)
    return parser.parse_args(words).options or {}


def _hooks(cfg: dict[str, Any], plan: Plan, ours: set[str]) -> list[dict[str, Any]]:
    def name(entry: dict[str, Any]) -> str:
        return str(entry.get('type')).rpartition('.')[2]

    entries = list(cfg.get('custom_hooks') or ())
    trial: dict[str, Any] = {'type': TRIAL_HOOK, 'folder': plan.folder}
    if plan.task == 'replay':
        probed = any(name(entry) in ('GradChecker', 'IterationTimer') for entry in entries)
        return [{**trial, 'probed': probed},
                *(entry for entry in entries if name(entry) not in ours)]
    if plan.task == 'profile':
        return [{**trial, 'probed': any(name(entry) == 'IterationTimer' for entry in entries)},
                *(entry for entry in entries if not name(entry).endswith(_NOT_IN_A_PROFILE))]
    own = next((entry for entry in entries if name(entry) == 'AutoResumeHook'), None)
    had_hook = own is not None or 'RecoveryHook' in map(name, entries)
    return [{**trial, 'compiled': bool(cfg.get('compile')), 'had_hook': had_hook},
            {'type': RESUME_HOOK, 'save_every': None, 'exit_code': 0,
             **{key: own[key] for key in ('exact', 'carry', 'forget') if own and key in own}},
            *(entry for entry in entries if name(entry) not in _NEVER_IN_A_TRIAL)]
