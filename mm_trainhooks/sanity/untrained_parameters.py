"""Finds trainable parameters that are in no optimizer, or that never change."""
from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base.contents import checksum
from ..gradients.gate import GradientGate
from ..gradients.naming import by_module
from . import internals
from .check import (
    FEW_STEPS,
    MANY_STEPS,
    Check,
    Messages,
    is_named_as_a_teacher,
    optimized,
    parameters_of,
)

_WATCHED_STEPS = range(4, 8)  # in which we see how the layers without a gradient are called
_FREEZE = 'If they should not learn, set requires_grad=False.'
_MESSAGES = {
    'outside': ('These parameters get gradients, but are in no optimizer: {}. They will never '
                'learn. Create and unfreeze them before the optimizer is built. ' + _FREEZE),
    'cut off': ('These parameters did not change in the whole run, although their layers are '
                'called: {}. No gradient reaches them. Look for a detach() or an output that is '
                'not used. ' + _FREEZE),
    'unused': ('These parameters did not change in the whole run, because they were never used: '
               '{}. Call their layers in forward, or remove them. ' + _FREEZE),
    'no step': ('These parameters never change, because their optimizer never steps: {}. Check '
                'that train_step, or an optimizer hook, updates with each optimizer.'),
    'rounded': ('These parameters never change, because 16 bits round their updates away: {}. '
                'Keep the weights in float32, and use AMP for half precision.')}
_SO_FAR = ('SanityCheckHook: no gradient has reached these parameters so far, although their '
           'layers are called: {}. That is fine if their loss begins later. Otherwise, look for a '
           'detach() or an output that is not used.')


@dataclass
class _Unchanged:
    layer: torch.nn.Module
    parameter: torch.Tensor
    start: int
    had_gradient: bool = False
    updates: int = 0  # of its optimizer
    chances: int = 0  # updates at a rate above zero that had stopped warming up
    rate: float = 0


class UntrainedParameters(Check):
    """A rate of zero, eval mode and `no_grad` all show that a layer is frozen on purpose."""

    name = 'untrained_parameters'
    patience = MANY_STEPS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._unchanged = {id(parameter): _Unchanged(layer, parameter, checksum(parameter))
                           for layer, parameter in parameters_of(self.run.model).values()}
        self._known = set(self._unchanged)
        self._frozen = {key: self._unchanged.pop(key) for key in self._known
                        if not self._unchanged[key].parameter.requires_grad}
        # After a resume, an optimizer has state only for the parameters that it has updated.
        self._never_updated = set(self._known) if not self.launch.first else {
            id(each) for optimizer in self.run.optimizers if optimizer.state
            for group in optimizer.param_groups for each in group['params']
            if each not in optimizer.state}
        self._updates: Counter[int] = Counter()  # by the id of an optimizer
        self._called: dict[int, bool] = {}  # by the id of a layer: was autograd ever on?
        self._in_eval_mode: set[torch.nn.Module] = set()
        self._handle: Any = None

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        count = self._updates[id(optimizer)] = self._updates[id(optimizer)] + 1
        if not self._unchanged or (count > 2 * MANY_STEPS and count % 10):  # to keep steps cheap
            return
        for each in self._unchanged.values():
            each.had_gradient = each.had_gradient or each.parameter.grad is not None
        for group in optimizer.param_groups:
            for each in filter(None, map(self._unchanged.get, map(id, group['params']))):
                rate = group.get('lr')
                rate = rate if isinstance(rate, (int, float)) else 1  # a tensor would cost a wait
                each.updates += 1
                each.chances += 0 < rate <= each.rate
                each.rate = rate

    def on_train_step(self) -> None:
        # A hook would make torch.compile build other kernels.
        if self.launch.steps in _WATCHED_STEPS and not internals.has_compiled() and not all(
                each.had_gradient for each in self._unchanged.values()):
            self._handle = torch.nn.modules.module.register_module_forward_pre_hook(self._note_call)

    def _note_call(self, layer: torch.nn.Module, inputs: Any) -> None:
        self._called[id(layer)] = self._called.get(id(layer)) or torch.is_grad_enabled()

    def on_step_outputs(self) -> None:
        self.close()
        if self.launch.steps + 1 == FEW_STEPS:  # `judge` may come just after a validation
            self._in_eval_mode = {each for each in self.run.model.modules() if not each.training}

    def close(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def judge(self, reports: list[Any]) -> Messages:
        if self.launch.steps < FEW_STEPS:
            return {}
        parameters, stepped = parameters_of(self.run.model), optimized(self.run)
        names = {id(each): name for name, (_, each) in parameters.items() if each.requires_grad}
        for key in (self._frozen.keys() & names.keys()) - stepped:
            if self._frozen[key].parameter.grad is not None:  # unfrozen, and left without optimizer
                self._unchanged[key] = replace(self._frozen.pop(key), had_gradient=True)
        self._unchanged = {key: each for key, each in self._unchanged.items()
                           if key in names and checksum(each.parameter) == each.start}
        all_stand_still = len(self._unchanged) == len(names)
        causes = {name: self._cause(self._unchanged[key], key in stepped, all_stand_still)
                  for key, name in names.items()
                  if key in self._unchanged and not is_named_as_a_teacher(name)
                  and self._unchanged[key].layer not in self._in_eval_mode}
        gate = self.run.find(GradientGate)
        if gate is not None:  # or GradChecker would warn of these too
            gate.use.known_outside = {key for key, name in names.items()
                                      if causes.get(name) == 'outside'}
        for layer, each in parameters.values():  # one that a step has made is judged next time
            if id(each) not in self._known and id(each) not in stepped:
                self._frozen[id(each)] = _Unchanged(layer, each, checksum(each))
            self._known.add(id(each))
        named = {cause: by_module([name for name in causes if causes[name] == cause],
                                  names.values()) for cause in set(causes.values()) if cause}
        if 'waiting' in named and self.launch.steps == MANY_STEPS:
            self.run.say(_SO_FAR.format(named['waiting']))
        return {cause: message.format(named[cause])
                for cause, message in _MESSAGES.items() if cause in named}

    def _cause(self, each: _Unchanged, has_optimizer: bool, all_stand_still: bool) -> str | None:
        launch, short = self.launch, each.parameter.element_size() < 4
        whole_run = launch.finished and not launch.first
        called = self._called.get(id(each.layer))
        if not has_optimizer and each.had_gradient:
            return None if short else 'outside'  # an optimizer may hold float32 copies of these
        if called is False or not self.is_sure:
            return None
        if has_optimizer and not each.updates:
            # A discriminator may begin late, so only the end tells, unless nothing moves at all.
            stuck = all_stand_still and not self.run.gradients_pending
            return 'no step' if whole_run or stuck else None
        if has_optimizer and not each.rate:
            return None
        if each.had_gradient:
            return 'rounded' if short and each.chances >= MANY_STEPS else None
        if called and id(each.parameter) in self._never_updated:
            return 'cut off' if launch.finished else 'waiting'  # its loss may begin late
        # Another stage may need it. Progressive GANs also reset the optimizer for each stage.
        return 'unused' if whole_run and self._called else None
