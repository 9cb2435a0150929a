"""Jobs whose metric waits for a file, fails or is killed, as a plan in the environment says.

    job = validating(tmp_path, dict(gated=[12]), at={15: open_gates})

The scores peak at iteration 24, so the best checkpoint is neither the first nor the last.
"""
import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch

from mm_trainhooks.base.process import has_ended
from mm_trainhooks.base.ranks import rank_and_size
from mm_trainhooks.checkpoints import reading
from mm_trainhooks.validation import pending_files, records

from . import main, toy
from .jobs import Job, wait_for
from .options import STACK

RESUME, SAFE = dict(type='AutoResumeHook'), dict(type='SafeValidationHook')
KEY = 'toy/accuracy' if STACK == 'engine' else 'accuracy'


def plan(**faults):
    return {'TOY_METRIC': json.dumps(faults)}


def planned(name):
    return json.loads(os.environ['TOY_METRIC']).get(name, ())


def _folder():
    return Path(os.environ['TOY_TRACE']).parent


def open_gates(runner=None):
    (_folder() / 'gate').touch()


def metric_events(folder):
    return Job(folder).events('metric')


def _misbehave(iteration, in_trainer):
    tries = sum(each['iter'] == iteration for each in metric_events(_folder()))
    helper = None
    if iteration in planned('helper'):
        helper = multiprocessing.get_context('fork').Process(target=time.sleep, args=(120,))
        helper.start()
    toy.record('metric', iter=iteration, in_trainer=in_trainer, pid=os.getpid(),
               helper=helper and helper.pid)
    if iteration in planned('gated'):
        wait_for((_folder() / 'gate').exists, what='training to go on')
    if iteration in planned('slow'):
        time.sleep(planned('seconds'))
    if iteration in planned('killed') or (iteration in planned('killed_once') and not tries):
        os.kill(os.getpid(), signal.SIGKILL)
    if iteration in planned('raises') or (iteration in planned('needs_cuda') and not in_trainer):
        raise RuntimeError('Cannot re-initialize CUDA in forked subprocess')


def drive(runner, train):
    trainer, stack = os.getpid(), main.stack

    def score(self, results, logger=None):
        iteration = runner.iter + (STACK == 'legacy' and not hasattr(runner, 'run_iter'))
        _misbehave(iteration, os.getpid() == trainer)
        weighted = sum(each * place for place, each in enumerate(results, 1)) / 1000
        return {'accuracy': weighted + (iteration == 24), 'samples': len(results)}

    if STACK == 'engine':
        stack.ToyMetric.compute_metrics = score
        if not planned('reader'):
            del stack.Recorder.after_val_epoch
    else:
        stack.Validation.evaluate = score
        if planned('reader'):
            stack.Recorder.after_train_epoch = lambda self, runner: toy.record(
                'validation', iter=runner.iter, score=runner.log_buffer.output.get('accuracy'))
            recorder = next(hook for hook in runner.hooks if isinstance(hook, stack.Recorder))
            runner.hooks.remove(recorder)
            del recorder.priority
            runner.register_hook(recorder, priority=75)  # between EvalHook and the loggers
    train()


class Remembering(toy.Net):
    """As StreamPETR's, its prediction leaves state behind, on which training depends."""

    def __init__(self):
        super().__init__()
        self.memory = {'seen': 0, 'sum': torch.zeros(()), 'random': np.random.RandomState(0)}

    def forward(self, x, y):
        memory, self.trained = self.memory, True
        return super().forward(x + 0.01 * (memory['seen'] + memory['sum'] + getattr(
            self, 'test_flag', 0) + memory['random'].rand()), y)

    def score(self, x, y):
        if planned('needs_a_step') and not hasattr(self, 'trained'):
            raise AttributeError('there are no prototypes yet')
        self.test_flag = True
        self.memory['seen'] += 1
        self.memory['sum'] += self.memory['random'].rand() + torch.rand(())
        if planned('broken') and rank_and_size()[0] == rank_and_size()[1] - 1:
            raise KeyError('lidar2img')
        return super().score(x, y)


def validating(folder, faults=None, hooks=(RESUME, SAFE), **options):
    return Job(folder, **{'hooks': list(hooks), 'drive': drive, 'env': plan(**faults or {}),
                          'samples': 48 * options.get('ranks', 1), **options})


def without_the_hook(job, **faults):
    return job.uninterrupted(drive=drive, env=plan(**faults), hooks=[
        hook for hook in job.options.hooks if hook['type'] != SAFE['type']])


def logged_scores(job):
    """The rows of the validations in the JSON logs, without their times."""
    pattern = '*/vis_data/scalars.json' if STACK == 'engine' else '*.log.json'
    rows = [json.loads(line) for path in sorted(job.work_dir.glob(pattern))
            if not path.is_symlink() for line in path.read_text().splitlines()]
    return [{key: value for key, value in row.items() if 'time' not in key}
            for row in rows if KEY in row or row.get('mode') == 'val']


def load(path):
    if STACK == 'engine':
        from mm_trainhooks.stacks.engine.state import read_checkpoint
        return read_checkpoint(str(path))
    return reading.read(path, {})


def best_files(job):
    found = {}
    for path in (*job.work_dir.glob('best_*.pth'), *job.work_dir.glob('model/*best.pth')):
        checkpoint = load(path)
        meta = checkpoint['meta']
        noted = meta['hook_msgs'] if 'hook_msgs' in meta else checkpoint['message_hub']
        noted = noted.get('runtime_info', noted)
        found[path.name] = (toy.digest(checkpoint['state_dict'].values()), meta['epoch'],
                            meta['iter'], path.parent.name == 'model' or noted['best_score'])
    return found


def states(job):
    return [(each.iteration, each.state) for each in records.read(job.work_dir)]


def assert_same_as_without_the_hook(job, **faults):
    stock = without_the_hook(job, **faults)
    for rank in range(job.options.ranks):
        assert job.events('result', rank)[-1] == stock.events('result', rank)[-1]
    assert logged_scores(job) == logged_scores(stock) != []
    assert best_files(job) == best_files(stock) != {}
    assert not (job.work_dir / pending_files.FOLDER).exists()


def assert_metrics_have_ended(job):
    pids = [pid for each in job.events('metric') for pid in (each['pid'], each['helper']) if pid]
    wait_for(lambda: all(map(has_ended, pids)), 20, 'the processes of the metric to end')
