"""The toy job as a user's project: a config file, and on MMCV 1.x a training script of its own."""
import argparse
import os
import sys
import traceback
from pathlib import Path

import torch

from mm_trainhooks import cli
from mm_trainhooks.trials import launch

from . import main
from .jobs import Job, free_port
from .options import STACK, Options


class Project(Job):
    def __init__(self, folder, **options):
        super().__init__(folder, **{'validate': False, **options})
        self.config = self.folder / 'toy config.py'
        if STACK == 'engine':
            main.stack.config(self.options, self.work_dir).dump(self.config)
            self.script = ['-m', 'mm_trainhooks', 'train']
        else:
            settings = {**main.stack.config(self.options), 'work_dir': str(self.work_dir),
                        'toy': vars(self.options)}
            self.config.write_text(''.join(f'{key} = {value!r}\n'
                                           for key, value in settings.items()))
            self.script = ['-m', 'harness.project']

    def own_command(self, *flags):
        return ['--', sys.executable, *self.script, self.config, *flags]

    def _cli(self, capfd, words, expect):
        if STACK == 'legacy' and '--' not in words:
            words = (*words, *self.own_command())
        capfd.readouterr()
        code = cli.main(list(map(str, words)))
        output = ''.join(capfd.readouterr())
        assert code == expect, output
        return output

    def verify(self, capfd, *flags, expect=0):
        return self._cli(capfd, ('verify', self.config, '--iters', 6, *flags), expect)

    def replay(self, capfd, *flags, path=None, expect=0):
        return self._cli(capfd, ('replay', path or self.work_dir, *flags), expect)

    def files(self):
        return {path: (path.lstat().st_mtime_ns, path.lstat().st_size)
                for path in (self.work_dir, *self.work_dir.rglob('*'))}


def fork_trials(monkeypatch, typed=''):
    """Trials of `python -m ...` are forked from this warm process. `typed` is their input.

    With --launcher there are two ranks, as under torchrun.
    """
    execute = launch.execute

    def fork(words, env, log):
        if words[:2] != [sys.executable, '-m']:
            return execute(words, env, log)
        reader, writer = os.pipe()
        os.write(writer, typed.encode())
        os.close(writer)
        pids = []
        for rank_env in _two_ranks() if '--launcher' in words else [{}]:
            pids.append(os.fork())
            if not pids[-1]:
                _run_module(words[2:], {**env, **rank_env}, log, reader)
        os.close(reader)
        return max(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 1
                   for _, status in [os.waitpid(pid, 0) for pid in pids])

    monkeypatch.setenv('TOY_TRACE', os.devnull)
    monkeypatch.setattr(launch, 'execute', fork)


def _two_ranks():
    port = str(free_port())
    return [dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE='2', MASTER_ADDR='127.0.0.1',
                 MASTER_PORT=port) for rank in '01']


def _run_module(words, env, log, stdin):
    code = 1
    try:
        if log is not None:
            os.dup2(log.fileno(), 1)
        sys.stdin = os.fdopen(stdin)
        sys.stdout = sys.stderr = os.fdopen(1, 'w', buffering=1)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = list(words)
        if STACK == 'legacy':
            train_as_mmdet_does()
            code = 0
        else:  # formatting a config takes longer than training the toy
            sys.modules['mmengine.config.config'].FormatCode = lambda text, **_: (text, False)
            code = cli.main(words[1:])
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def train_as_mmdet_does():
    from mmcv import Config, DictAction

    parser = argparse.ArgumentParser()
    parser.add_argument('config')
    parser.add_argument('--work-dir')
    parser.add_argument('--resume-from')
    parser.add_argument('--launcher', default='none')
    parser.add_argument('--local_rank')
    parser.add_argument('--seed', type=int)
    parser.add_argument('--deterministic', action='store_true')
    parser.add_argument('--cfg-options', nargs='+', action=DictAction, default={})
    args = parser.parse_args()
    cfg = Config.fromfile(args.config)
    cfg.merge_from_dict(args.cfg_options)
    work_dir = Path(args.work_dir or cfg.work_dir)
    work_dir.mkdir(parents=True, exist_ok=True)
    (work_dir / Path(args.config).name).write_text(cfg.text)
    options = Options(**{
        **cfg.toy, 'hooks': cfg.custom_hooks, 'resume': args.resume_from or cfg.get('resume_from'),
        'config': {**cfg.toy.config, 'checkpoint_config': cfg.checkpoint_config,
                   'log_config': cfg.log_config, 'custom_hooks': cfg.custom_hooks}})
    if args.seed is not None:
        options.seed = args.seed
    torch.backends.cudnn.deterministic = args.deterministic
    if args.launcher != 'none':
        main.dist.init_process_group('gloo')
    options.ranks = 1 if args.launcher == 'none' else main.dist.get_world_size()
    main.stack.train(options, work_dir)


if __name__ == '__main__':
    train_as_mmdet_does()
