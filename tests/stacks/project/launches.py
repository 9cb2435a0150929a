"""python launches.py JSON: runs mmdet3d's tools/train.py several times, and imports it only once.

JSON lists the launches, each with `arguments` and `env`. A launch is forked, into a session of its
own, and adds a line to `steps.jsonl` in its work dir for each step, if it has the hook `NoteSteps`.
Each of mmdet3d's functions that numba has compiled, in any process, adds a line to $COMPILED.
"""
import json
import multiprocessing
import os
import runpy
import sys
import time
from pathlib import Path

import mmdet3d.apis
import mmdet3d.datasets
import mmdet3d.models
from numba.core import event
from shims import HOOKS, Hook

from mm_trainhooks.base import contents

_since = []  # not on the hook, whose attributes a resume would restore


def _cpu_seconds():
    """Of the trainer, and of the workers that it has now."""
    ticks = sum(int(field) for child in multiprocessing.active_children() for field in Path(
        f'/proc/{child.pid}/stat').read_text().rpartition(')')[2].split()[11:13])
    return time.process_time(), ticks / os.sysconf('SC_CLK_TCK')


@HOOKS.register_module()
class NoteSteps(Hook):
    """`wait` and `cpu` are what lay between the step before, or before_run, and this one."""

    def before_run(self, runner):
        _since[:] = time.monotonic(), time.process_time()

    def before_train_iter(self, runner, **arguments):
        trainer, workers = _cpu_seconds()
        line = dict(iter=runner.iter, epoch=runner.epoch, wait=time.monotonic() - _since[0],
                    cpu=trainer - _since[1] + workers,
                    batch=contents.digest(arguments.get('data_batch') or runner.data_batch))
        with open(Path(runner.work_dir, 'steps.jsonl'), 'a') as file:
            print(json.dumps(line), file=file)

    def after_train_iter(self, runner, **_):
        self.before_run(runner)


class _NoteCompiling(event.Listener):
    def on_start(self, event):
        pass

    def on_end(self, event):
        function = event.data['dispatcher'].py_func
        if str(function.__module__).startswith('mmdet3d'):
            with open(os.environ.get('COMPILED', os.devnull), 'a') as file:
                print(function.__name__, event.data['args'], file=file)


def _train(arguments, env):
    os.setsid()
    os.environ.update(env)
    sys.argv = [str(Path(mmdet3d.__file__).parent / '.mim/tools/train.py'), *arguments]
    runpy.run_path(sys.argv[0], run_name='__main__')


if __name__ == '__main__':
    event.register('numba:compile', _NoteCompiling())
    for launch in json.loads(sys.argv[1]):
        process = multiprocessing.get_context('fork').Process(target=_train, kwargs=launch)
        process.start()
        process.join()
        if process.exitcode != (75 if 'STOP_AT' in launch['env'] else 0):
            sys.exit(f'exit {process.exitcode} from {launch}')
