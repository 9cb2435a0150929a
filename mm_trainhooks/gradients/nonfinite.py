"""Describes a step that went wrong."""
from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch

from ..base.text import name_some
from ..checkpoints.weights import nonfinite
from ..run.events import Position
from ..run.probe import StepProbe
from ..run.protocol import Run
from .naming import by_module, name_ranks, name_samples, nonfinite_values
from .use import GradientUse

_RANKS_SHOWN = 4


class Fault(NamedTuple):
    """What one rank saw, in words. An empty field means that all of it is finite."""

    rank: int
    position: Position
    losses: str
    gradients: str
    first: str  # the first parameter in the order of backward whose gradient is not finite
    inputs: str
    weights: str
    samples: str
    loss_seen: bool
    indices: Sequence[Any] = ()

    @classmethod
    def of(cls, run: Run, probe: StepProbe, use: GradientUse,
           broken: Sequence[torch.Tensor]) -> Fault:
        assert run.step is not None
        names = [use.names.get(id(parameter), f'a tensor of shape {tuple(parameter.shape)}')
                 for parameter in broken]
        totals = [found for total in probe.totals for found in nonfinite_values(total)]
        # A model may also return figures that are only logged, and those may be NaN at will.
        terms = [found for terms in probe.terms for found in nonfinite_values(terms)
                 if 'loss' in found]
        return cls(run.ranks.rank, run.step.position,
                   name_some(terms or totals) if totals or names else '',
                   by_module(names, use.trainable),
                   next(filter(set(names).__contains__, use.reached), ''),
                   name_some(nonfinite_values(run.step.batch)),
                   by_module(nonfinite(use.parameters), use.parameters), name_samples(run.step),
                   bool(probe.totals or probe.terms), run.step.indices or ())


def to_blame(faults: Sequence[Fault]) -> Sequence[Fault]:
    """DDP spreads a bad gradient to every rank, so those with a bad loss are the ones to blame."""
    return [fault for fault in faults if fault.losses] or faults


def describe(faults: Sequence[Fault], size: int) -> str:
    blamed = to_blame(faults)
    first = blamed[0]
    lines = [f'The {"loss" if first.losses else "gradient"} is not finite in '
             f'{first.position.advanced()}, on '
             f'{name_ranks([fault.rank for fault in blamed], size)}.']
    for fault in blamed[:_RANKS_SHOWN]:
        where = f' on rank {fault.rank}' if size > 1 else ''
        if fault.losses:
            lines.append(f'Loss terms{where}: {fault.losses}')
        lines.append(f'Samples{where}: {fault.samples}')
        if fault.inputs:
            lines.append(f'Not finite in the batch itself{where}: {fault.inputs}')
    if first.weights:
        lines.append(f'Not finite among the weights, before this update: {first.weights}')
    lines.append(f'Gradients: {first.gradients or "all finite"}')
    if not first.loss_seen:
        lines.append('The loss was not checked, since train_step calls backward by itself.')
    elif not first.losses:
        lines.append('The loss is finite, so this was born in backward'
                     + (' on one rank or more' if size > 1 else '')
                     + (f', at or just behind {first.first}' if first.first else '')
                     + '. Look for sqrt, norm or acos at the edge of its domain, a NaN hidden by '
                       'torch.where, or an overflow.')
    return '\n  '.join(lines)
