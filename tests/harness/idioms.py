"""Ordinary hooks and nets that resume right without this package, and so must with it."""
import copy
import json
import os
import pickle
import shutil
import tempfile
import time

import numpy as np
import torch
from torch.nn.utils import prune

from . import toy
from .composed import clipping
from .options import STACK
from .stateful import Hook, hook, net_of


def setting(name, default):
    """As if it came from the config, or the code were edited."""
    return json.loads(os.environ.get(name, json.dumps(default)))


class Options:
    def __init__(self, **values):
        self.values = values

    def __getattr__(self, name):
        return self.__dict__['values'][name]


class OddObjects(toy.Net):
    def __init__(self):
        super().__init__()
        self.options = Options(scale=1.0)
        self.fixed = torch.eye(4, dtype=torch.float64).to_sparse()
        self.graph = torch.eye(4).to_sparse()

    def forward(self, x, y):
        self.fixed, self.graph = self.fixed.to(x), self.graph * 0.9
        self.late = Options(scale=float(x.mean()))
        return super().forward(torch.sparse.mm(self.fixed, torch.sparse.mm(self.graph, x)), y)


class Edited(toy.Net):
    """Training moves a tensor, ramps one key of a dict, and makes a prior from a setting."""

    def __init__(self):
        super().__init__()
        self.class_weight = torch.from_numpy(np.array(setting('CLASS_WEIGHT', [1.0, 2.0, 3.0])))
        self.shares = setting('SHARES', {'main': 1.0, 'ramp': 0.0})
        self.threshold = setting('THRESHOLD', 1.0)
        self.head.bias_values, self.head.prior = setting('PRIOR', [1.0, 2.0]), None
        self.memory = None

    def forward(self, x, y):
        self.class_weight = self.class_weight.to(x)
        self.shares['ramp'] += 1
        self.threshold /= 2
        if self.head.prior is None:
            self.head.prior = x.new_tensor(self.head.bias_values)
        self.memory = torch.ones(2) + (0 if self.memory is None else self.memory)
        toy.record('used', class_weight=self.class_weight.tolist(), shares=self.shares,
                   threshold=self.threshold, prior=self.head.prior.tolist(),
                   memory=float(self.memory[0]))
        return super().forward(x, y)


class DrawsItsBank(toy.Net):
    def __init__(self):
        super().__init__()
        self.bank = torch.randn(8)

    def forward(self, x, y):
        self.bank = 0.9 * self.bank + 0.1 * x.mean(0)
        toy.record('bank', value=self.bank.tolist())
        return super().forward(x + self.bank, y)


@hook
class Anneals(Hook):
    total = None

    def before_train_iter(self, runner, **_):
        if self.total is None:
            self.total = runner.max_iters
        toy.record('progress', value=(runner.iter + 1) / self.total)


@hook
class SecondStage(Hook):
    def __init__(self, what):
        self.what, self.done = what, False

    def before_train_iter(self, runner, **_):
        if runner.iter >= 4 and not self.done:
            getattr(self, self.what)(runner)
            self.done = True

    def clipping(self, runner):
        clipping(runner)['max_norm'] *= 0.1

    def average(self, runner):
        ema = next(each for each in runner.hooks if type(each).__name__ == 'EMAHook')
        getattr(ema, 'ema_model', ema).momentum = 0.5

    def accumulation(self, runner):
        runner.optim_wrapper._accumulative_counts = 2


@hook
class ZeroesTheHeadOnce(Hook):
    done = False

    def before_train_iter(self, runner, **_):
        if not self.done:
            torch.nn.init.zeros_(net_of(runner).head.weight)
            self.done = True


@hook
class PullsToTheStart(Hook):
    def before_train(self, runner):
        self.start = [each.detach().clone() for each in runner.model.parameters()]

    if STACK == 'legacy':
        before_run = before_train

    def after_train_iter(self, runner, **_):
        for parameter, start in zip(runner.model.parameters(), self.start):
            parameter.data.lerp_(start, 0.1)


@hook
class CopiesTheModel(Hook):
    def before_run(self, runner):
        runner.average = copy.deepcopy(runner.model)
        toy.record('copy', weights=toy.digest(runner.average.state_dict().values()))


@hook
class OfItsLaunch(Hook):
    """Each value but `steps` is of one process, on one node."""

    def __init__(self):
        self.began = self.ticks = self.pid = self.folder = None
        self.steps = 0

    def after_train_iter(self, runner, **_):
        if self.began is None:
            self.began = time.time()
        if self.ticks is None:
            self.ticks = time.monotonic()
        if self.pid is None:
            self.pid = os.getpid()
        if self.folder is None:
            self.folder = tempfile.mkdtemp(dir=os.environ['NODE'])
        self.steps += 1
        shutil.copy(__file__, f'{self.folder}/last')
        toy.record('launch', began=self.began, ticks=self.ticks, own=self.pid == os.getpid(),
                   steps=self.steps)


@hook
class KeepsTwoFiles(Hook):
    def __init__(self):
        self.scores, self.paths = [], []

    def after_train_iter(self, runner, **_):
        self.scores.append(runner.iter)
        self.paths.append(f'{runner.work_dir}/weights{runner.iter + 1}')
        shutil.copy(__file__, self.paths[-1])
        if len(self.scores) > 2:
            del self.scores[0]
            os.remove(self.paths.pop(0))
        assert len(self.scores) == len(self.paths)


@hook
class TimesItself(Hook):
    """Its count is all that tells it to read the clock."""

    steps = 0

    def after_train_iter(self, runner, **_):
        self.steps += 1
        if self.steps == 3:
            self.began = time.time()
        assert self.steps < 3 or time.time() >= self.began


@hook
class SetsUpInAFirstBatch(Hook):
    """It also empties its folder as each epoch begins."""

    def before_train_epoch(self, runner):
        shutil.rmtree(f'{runner.work_dir}/pictures{runner.epoch}', ignore_errors=True)
        os.mkdir(f'{runner.work_dir}/pictures{runner.epoch}')

    def after_train_iter(self, runner, **_):
        if runner.iter % 12 == 0:
            self.folder = f'{runner.work_dir}/pictures{runner.epoch}'
        shutil.copy(__file__, f'{self.folder}/{runner.iter}')


@hook
class Freezes(Hook):
    def __init__(self, start):
        self.start = start

    def before_train_iter(self, runner, **_):
        if runner.iter >= self.start:
            net_of(runner).head.requires_grad_(False)


@hook
class Stages(Hook):
    def __init__(self, scales):
        self.scales, self.stage = scales, None

    def before_train_iter(self, runner, **_):
        if self.stage != min(runner.iter // 3, 1):
            self.stage = min(runner.iter // 3, 1)
            net_of(runner).scale = self.scales[self.stage]


@hook
class PrunesForAnEpoch(Hook):
    def before_train_epoch(self, runner):
        prune.l1_unstructured(net_of(runner).head, 'weight', 0.2)

    def after_train_epoch(self, runner):
        prune.remove(net_of(runner).head, 'weight')


@hook
class Notifies(Hook):
    def __init__(self):
        self.headers, self.phase = None, 'first'
        self.session = {'key': os.environ['FIRST_KEY'], 'calls': 0}
        self.client = None

    def after_train_iter(self, runner, **_):
        if self.headers is None:
            self.headers = {'Authorization': 'Bearer ' + os.environ['SECOND_KEY']}
        with open(os.environ['KEY_FILE']) as file:
            self.rotating = f'{file.read()}-{runner.iter}'
        if self.client is None:
            self.client = {'token': self.rotating.rpartition('-')[0], 'calls': 0}
        self.client['calls'] += 1
        self.session['calls'] += 1
        if runner.iter == 2:
            self.phase = 'second'
        toy.record('keys', used=[self.session['key'], self.headers['Authorization'],
                                 self.client['token']], calls=self.session['calls'],
                   phase=self.phase)


@hook
class KeepsEveryLoss(Hook):
    def __init__(self):
        self.tensors, self.rows, self.arrays = [], [], []

    def after_train_iter(self, runner, **_):
        if runner.iter == 0:
            self.tensors += list(torch.rand(2001).unbind())
            self.rows += [{'iter': number, 'loss': (number / 7, 'a')} for number in range(2001)]
            self.arrays += [each.numpy() if each > 0.1 else None for each in self.tensors]
        toy.record('losses', digest=toy.digest(self.tensors), rows=repr(self.rows[::999]),
                   arrays=repr(self.arrays[::20]))


@hook
class KeepsPredictions(Hook):
    """As mmdet 2's EvalHook does, and a history of scores, which is state."""

    def __init__(self):
        self.latest_results, self.validations = None, []

    def before_run(self, runner):
        score = net_of(runner).score

        def keep(x, y):
            self.latest_results = [{'boxes': torch.rand(3000, 9)} for _ in range(4)]
            self.validations = [*self.validations[:-1], runner.iter]
            return score(x, y)

        net_of(runner).score = keep


@hook
class SavesItsDict(Hook):
    def __init__(self):
        self.steps = 0

    def after_train_iter(self, runner, **_):
        self.steps += 1
        twin = pickle.loads(pickle.dumps(copy.deepcopy(self)))
        net_of(runner).head.bias.data += 0.01 * twin.steps

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@hook
class NotesTheEndOfWarmup(Hook):
    """Its flag has no effect where it is set. It also keeps a count in the stack's checkpoints."""

    def __init__(self):
        self.warm, self.count = False, 0

    def before_train_iter(self, runner, **_):
        self.count += 1
        if runner.iter == 3:
            self.warm = True

    def after_train_iter(self, runner, **_):
        if self.warm:
            net_of(runner).head.bias.data.mul_(1 - 0.001 * self.count)

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['count'] = self.count

    def after_load_checkpoint(self, runner, checkpoint):
        self.count = checkpoint['count']
