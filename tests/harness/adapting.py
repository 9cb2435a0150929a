"""Hooks and optimizers that adapt the data or the updates to how training has gone."""
import numpy as np
import torch

from . import toy, troubles
from .options import STACK
from .stateful import (
    Hook,
    Piped,
    Shift,
    hook,
    loader_of,
    net_of,
    optimizer_of,
    replace_loader,
    wider_loader,
)


class Labelled(Piped):
    def __init__(self, size, training=True):
        super().__init__(size, training)
        self.shift = 0.0


class Damaged(troubles.Mosaics):
    shift = 0.0


def _level(runner):
    return float(net_of(runner).head.weight.detach().abs().mean())


@hook
class SetsDifficulty(Hook):
    """Decides from its own history, and keeps each round's weights."""

    def __init__(self):
        self.levels = []

    def after_train_iter(self, runner, **_):
        self.levels.append(_level(runner))

    def after_train_epoch(self, runner):
        toy.record('round', level=_level(runner))
        loader_of(runner).dataset.shift += sum(self.levels) / len(self.levels)
        self.levels = []


@hook
class Relabels(Hook):
    """From the weights, at the start of each epoch or of the second alone."""

    def __init__(self, how):
        self.how = how

    def before_train_epoch(self, runner):
        dataset = loader_of(runner).dataset
        if self.how == 'in place':
            dataset.points[:, 0] += _level(runner)
        elif runner.epoch == 1 and self.how == 'behind a flag':
            dataset.shift, self.done = _level(runner), True
        elif runner.epoch == 1 and self.how == 'a large array':
            dataset.points = dataset.points + _level(runner)
            dataset.labels = np.full(2**18, _level(runner))
        elif runner.epoch and self.how == 'a new loader':
            loader = wider_loader(runner, 4, type(dataset)(len(dataset)))
            loader.dataset.points += _level(runner)
            replace_loader(runner, loader)


@hook
class NeedsItsHistory(SetsDifficulty):
    def after_train_epoch(self, runner):
        pass

    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            loader_of(runner).dataset.pipeline = [Shift(self.levels[-1])]


@hook
class ShiftsAfterValidation(Hook):
    def after_val_epoch(self, runner, metrics=None):
        loader_of(runner).dataset.shift += _level(runner)


class Decays(Hook):
    def before_train_iter(self, runner, **_):
        net_of(runner).head.weight.data.mul_(0.9)


@hook
class Retunes(Hook):
    def __init__(self, what):
        self.what = what

    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            getattr(self, self.what)(runner)

    def clipping(self, runner):
        if STACK == 'engine':
            runner.optim_wrapper.clip_grad_kwargs['max_norm'] = 0.01
        else:
            next(each for each in runner.hooks if hasattr(each, 'grad_clip')).grad_clip[
                'max_norm'] = 0.01

    def hooks(self, runner):
        runner.register_hook(Decays(), 'LOWEST')


@hook
class Anchors(Hook):
    """Makes from the first weights: masks of over 1 MiB, floats, and a copy on the model."""

    def before_train(self, runner):
        head = net_of(runner).head
        self.masks = [(head.weight > 0).float() for _ in range(3)]
        self.norms = [float(each.detach().norm()) for each in net_of(runner).parameters()]
        head.anchor = head.bias.detach().clone()

    if STACK == 'legacy':
        before_run = before_train

    def before_train_iter(self, runner, **_):
        head = net_of(runner).head
        head.weight.data.mul_(0.99 + 0.01 * self.masks[0] + 1e-4 * self.norms[-1])
        head.bias.data.lerp_(head.anchor, 0.1)


class VeryWide(toy.Net):
    def __init__(self):
        super().__init__(width=30_000)


class Lookahead(torch.optim.SGD):
    count = 0

    def step(self, closure=None):
        super().step()
        self.count += 1
        if self.count % 5 == 0:
            self.param_groups[0]['params'][0].data.mul_(0.5)


@hook
class LooksAhead(Hook):
    def before_run(self, runner):
        optimizer = optimizer_of(runner)
        optimizer.__class__ = Lookahead
        vars(optimizer).pop('step', None)  # a scheduler's counting wrapper
