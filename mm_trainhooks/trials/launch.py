"""Runs a training command for a trial, away from the user's own work dir."""
from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import IO, Any, Sequence

from .. import launching
from ..base import files
from ..base.arguments import UsageError
from . import trial_config
from .trial import Plan

_PACKAGE_HOME = Path(__file__).absolute().parents[2]
_OPTION_FLAGS = ('--cfg-options', '--cfg_options', '--options')
_RESUME_FLAGS = ('--resume', '--resume-from', '--resume_from')
_AUTO_RESUME_FLAGS = ('--auto-resume', '--auto_resume')
_LOG_LINES_SHOWN = 30


def config_named_by(command: Sequence[str]) -> Path:
    """The last Python file that is not the script."""
    for before, word in reversed(list(zip(command, command[1:]))):
        if (word.endswith('.py') and os.path.isfile(word)
                and not Path(before).name.startswith('python')
                and b'__main__' not in Path(word).read_bytes()):
            return Path(word)
    raise UsageError(f'the command after -- names no config file: {shlex.join(command)}')


class TrainingCommand:
    """The user's command, without its work dir and resume, and with a slot for the config."""

    def __init__(self, config: Path, words: Sequence[str], cfg_options: Sequence[str]) -> None:
        self.config = config.absolute()
        self.cfg_options: list[str] = []
        self.real_work_dirs: list[str] = []
        self._words = self._sift(words) if words else [
            sys.executable, '-m', 'mm_trainhooks', 'train', None, '--hooks']
        if None not in self._words:
            raise UsageError(f'the command after -- must name the config, {config}, as one of its '
                             f'words: {shlex.join(words)}')
        self.cfg_options += cfg_options
        for option in self.cfg_options:
            if '=' not in option or option.startswith('-'):
                raise UsageError(f'--cfg-options {option!r} is not KEY=VALUE; try load_from=None')

    def _sift(self, words: Sequence[str]) -> list[str | None]:
        kept: list[str | None] = []
        rest = list(words)
        while rest:
            word = rest.pop(0)
            flag, equals, value = word.partition('=')
            if flag in _OPTION_FLAGS:
                # The trial config applies them, before it redirects the folders that they may name.
                self.cfg_options += [value] if equals else []
                while rest and '=' in rest[0] and not rest[0].startswith('-'):
                    self.cfg_options.append(rest.pop(0))
            elif trial_config.is_work_dir_flag(flag) or flag in _RESUME_FLAGS:
                if not equals and rest and not rest[0].startswith('-') and (
                        not self._is_config(rest[0])):
                    value = rest.pop(0)
                if value and flag not in _RESUME_FLAGS:
                    self.real_work_dirs.append(value)
            elif flag.startswith('--') and self._is_config(value):
                kept += [flag, None]
            elif word not in _AUTO_RESUME_FLAGS:
                kept.append(None if self._is_config(word) else word)
        return kept

    def _is_config(self, word: str) -> bool:
        return os.path.isfile(word) and os.path.samefile(word, self.config)

    def launch(self, folder: Path, task: str, interactive: bool = False,
               **details: Any) -> dict[str, Any]:
        """What the trial reports. Its output is added to `log_path(folder)`, unless interactive."""
        folder.mkdir(parents=True, exist_ok=True)
        plan = Plan(str(folder.absolute()), task, str(self.config), self.cfg_options,
                    self.real_work_dirs, details)
        plan.write()
        plan.outcome_path.unlink(missing_ok=True)
        config = str(trial_config.write(plan))
        words = [config if word is None else word for word in self._words]
        with open(log_path(folder), 'ab') as log:
            try:
                code = execute(words, _environment(task), None if interactive else log)
            except OSError as error:
                raise UsageError(f'{words[0]} could not be started: {error}') from None
        outcome = files.read_json(plan.outcome_path)
        if 'refused' in outcome:
            raise UsageError(outcome['refused'])
        if code or not outcome:
            lines = log_path(folder).read_text(errors='replace').splitlines()
            raise UsageError('\n'.join([
                f'the training command exited with {code}:' if code else
                'the training command ended without training on the config:',
                *lines[-_LOG_LINES_SHOWN:]]))
        return outcome


def log_path(folder: Path) -> Path:
    return folder / 'output.log'


def _environment(task: str) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items()
           if not name.startswith(('SUBMIT_SCRIPTS', launching.VARIABLE))}
    if _PACKAGE_HOME.name not in ('site-packages', 'dist-packages'):  # a checkout, not installed
        env['PYTHONPATH'] = os.pathsep.join(filter(None, [env.get('PYTHONPATH'),
                                                          str(_PACKAGE_HOME)]))
    if task == 'replay':
        env['CUDA_LAUNCH_BLOCKING'] = '1'  # so that a failing kernel raises in its own line
    return env


def execute(words: Sequence[str], env: dict[str, str], log: IO[bytes] | None) -> int:
    """A new process each time, so that not even Python's hash seed carries over."""
    return subprocess.run(words, env=env, stdout=log, stderr=log,
                          stdin=None if log is None else subprocess.DEVNULL).returncode
