"""Keeps the first step after a resume from being DDP's first.

DDP regroups its gradients after one step, or after two with `static_graph`. From three ranks on,
the grouping decides the order in which they are summed, and so the last bits of the sum.
"""
from __future__ import annotations

import copy
from typing import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from ..checkpoints import rank_state
from ..checkpoints.plain import map_tensors
from ..run.events import Listener, Step
from ..run.protocol import Run
from .observed.carrier import AttributeSaver
from .observed.edits import Edits


class BucketWarmup(Listener):
    def __init__(self, carrier: Callable[[], AttributeSaver]) -> None:
        self._carrier = carrier

    def on_step_begin(self, run: Run, step: Step) -> None:
        if step.passed_over:
            return  # its batch may raise
        run.unlisten(self)
        wrapper = run.wrapped_model
        if not isinstance(wrapper, DistributedDataParallel):
            return
        passes = (2 if getattr(wrapper, 'static_graph', False)
                  else 0 if getattr(wrapper, 'find_unused_parameters', False) else 1)
        for _ in range(min(passes, step.position.iter)):
            _pass_without_trace(run, step, self._carrier())


def _pass_without_trace(run: Run, step: Step, carrier: AttributeSaver) -> None:
    modules = {'model': run.model}
    owners = [*run.state.stateful().values(), rank_state.ZeroGradients(run.model)]
    states = [copy.deepcopy(owner.state_dict()) for owner in owners]
    buffers = map_tensors(rank_state.module_parts(modules, lambda _, value: value), torch.clone)
    observed = {name: rank_state.part_of(value, name, lambda _, item: item)
                for name, value in carrier.collect().items()}
    observed = map_tensors(observed, torch.clone)
    run.step = None  # so that whatever watches steps leaves this pass alone
    try:
        run.throwaway_backward(copy.deepcopy(step.batch))
    finally:
        run.step = step
    for parameter in run.model.parameters():
        parameter.grad = None
    with torch.no_grad():
        rank_state.load_module_parts(modules, buffers)
    carrier.restore(lambda name: rank_state.value_of(observed[name], run.device), Edits())
    for owner, state in zip(owners, states):
        owner.load_state_dict(state)
