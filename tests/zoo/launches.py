"""Runs a toolbox's own train.py, in a fork of this process."""
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys
from unittest import mock

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from harness.jobs import free_port
from harness.toy import digest
from mm_trainhooks import cli
from mm_trainhooks.trials import launch

from . import shrinking, toolboxes

_SECONDS = 600


@HOOKS.register_module()
class Witness(Hook):
    """Notes each iteration's live weights, and sends the job SIGTERM in iteration $STOP_AT."""

    priority = 'LOWEST'

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self._note(runner, runner.iter + 1, losses={
            name: repr(float(value)) for name, value in outputs.items() if 'loss' in name})
        if os.environ['STOP_AT'] == str(runner.iter + 1):
            assert os.getsid(0) == os.getpid(), 'only a session that this job leads is signalled'
            os.killpg(0, signal.SIGTERM)

    def after_train(self, runner):
        self._note(runner, 'end')

    @staticmethod
    def _note(runner, moment, **more):
        averages = [hook.ema_model for hook in runner.hooks if hasattr(hook, 'ema_model')]
        tensors = [tensor for module in (runner.model, *averages)
                   for tensor in module.state_dict().values()]
        with open(f'{runner.work_dir}/witness_{runner.rank}.jsonl', 'a') as file:
            print(json.dumps(dict(moment=moment, **more, weights=digest(tensors))), file=file)


def _train(script, arguments, folder, log, env):
    os.setsid()
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = sys.__stdout__ = sys.__stderr__ = os.fdopen(1, 'w', buffering=1)
    random.seed()  # as in a new process
    np.random.seed()
    torch.seed()
    os.environ.update({name: str(value) for name, value in env.items()})
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name='__main__')


def _fork(*arguments):
    process = multiprocessing.get_context('fork').Process(target=_train, args=arguments)
    process.start()
    return process


def _exit_code(process):
    process.join(_SECONDS)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return process.exitcode


class Training:
    """One run of a model, over all its launches. `folder` has data/."""

    def __init__(self, model, folder, work_dir, hooks=(), **auto_resume):
        self._model, self._folder, self._work_dir = model, folder, work_dir
        self._script = str(toolboxes.folder(model.toolbox) / 'tools/train.py')
        work_dir.mkdir()
        cfg = shrinking.shrunk(model)
        cfg['custom_hooks'] += [dict(type='mm_trainhooks.AutoResumeHook', **auto_resume),
                                *hooks, dict(type='Witness')]
        self._config = work_dir.with_suffix('.py')  # inside, the runner would write over it
        self._config.write_text(''.join(f'{key} = {value!r}\n' for key, value in cfg.items()))

    @property
    def log(self):
        return (self._work_dir / 'output.log').read_text(errors='replace')

    def launch(self, stop_at=None):
        ranks = self._model.ranks
        arguments = [str(self._config), '--work-dir', str(self._work_dir),
                     '--launcher', 'pytorch' if ranks > 1 else 'none']
        port = free_port()
        processes = []
        for rank in range(ranks):
            env = dict(STOP_AT=stop_at)
            if ranks > 1:
                env.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, MASTER_ADDR='127.0.0.1',
                           MASTER_PORT=port)
            processes.append(_fork(self._script, arguments, self._folder,
                                   self._work_dir / 'output.log', env))
        codes = [_exit_code(process) for process in processes]
        assert codes == [75 if stop_at else 0] * ranks, f'exit {codes}:\n{self.log[-5000:]}'
        return self

    def verify(self, *flags):
        """The exit status of `mm-trainhooks verify`, whose launches are forks too."""
        def execute(words, env, log):
            process = _fork(words[1], words[2:], self._folder, log.name, {**env, 'STOP_AT': None})
            return _exit_code(process)

        config = str(self._config)
        with mock.patch.object(launch, 'execute', execute):
            return cli.main(['verify', config, *flags, '--', sys.executable, self._script, config])

    def launch_with_stops(self):
        for stop_at in (*self._model.stops, None):
            self.launch(stop_at)
        return self

    def seen(self, rank=0):
        lines = (self._work_dir / f'witness_{rank}.jsonl').read_text().splitlines()
        return [json.loads(line) for line in lines]
