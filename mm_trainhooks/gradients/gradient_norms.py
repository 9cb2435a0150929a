"""Reads all of an optimizer's gradients with one transfer to the host."""
from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..base import torch_internals
from ..base.devices import on_accelerator
from ..base.ranks import Ranks


class Reading(NamedTuple):
    parameters: list[torch.Tensor]  # those with a gradient
    norms: list[float]  # still multiplied by `scale`
    scale: float
    bad_norms: bool  # a gradient is not finite, or is too large to square
    bad_loss: bool
    loss: float
    bad_extra: bool  # on this rank


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _stack(scalars: list[torch.Tensor]) -> torch.Tensor:
    try:
        return torch.stack(scalars)
    except RuntimeError:  # the model is spread over devices
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])


@torch.no_grad()
def read(optimizer: Optimizer, losses: Sequence[Any], scaler: Any, ranks: Ranks | None = None,
         doubted: bool = False, earlier_losses: Sequence[float] = (),
         extra: torch.Tensor | None = None) -> Reading:
    """With `ranks`, every rank must call, and all get the same two flags and the same loss.

    `doubted` counts as a bad loss. The loss is a mean over the ranks, and with `earlier_losses`.
    `extra` is one more number to check in the same transfer.
    """
    parameters, gradients = [], []
    for settings in optimizer.param_groups:
        for parameter in settings['params']:
            gradient = parameter.grad
            if gradient is not None:
                parameters.append(parameter)
                gradients.append(_values(gradient) if gradient.is_sparse else gradient)
    scalars = torch_internals.norms(gradients)
    scalars += [loss.sum() if loss.dim() else loss
                for loss in losses if isinstance(loss, torch.Tensor)]
    count, end = len(parameters), len(scalars)
    device = (scalars or optimizer.param_groups[0]['params'])[0].device
    if scaler is not None:
        scalars.append(scaler.scale(torch.ones((), device=device)).reshape(()))  # get_scale syncs
    if extra is not None:
        scalars.append(extra)
    packed = _stack(scalars) if scalars else torch.zeros(0, device=device)
    group = ranks and ranks.group
    if group is not None and on_accelerator(packed.device) and dist.get_backend() == 'nccl':
        bad = ~torch.isfinite(packed)
        packed = packed.double()
        shared = torch.stack([bad[:count].sum().double(),
                              bad[count:end].sum().double() + int(doubted),
                              packed[count:end].sum() + sum(earlier_losses)])
        dist.all_reduce(shared)
        *values, bad_norms, bad_loss, loss = torch.cat([packed, shared]).tolist()
    else:
        values = packed.tolist()
        bad_norms = not math.isfinite(sum(values[:count]))
        bad_loss = doubted or not math.isfinite(sum(values[count:end]))
        loss = sum(values[count:end]) + sum(earlier_losses)
        if group is not None:
            shared = torch.tensor([bad_norms, bad_loss, loss], dtype=torch.float64)
            dist.all_reduce(shared, group=group)
            bad_norms, bad_loss, loss = shared.tolist()
    steps = (ranks.size if ranks else 1) * (len(earlier_losses) + 1)
    return Reading(parameters, values[:count], 1.0 if scaler is None else values[end],
                   bool(bad_norms), bool(bad_loss), loss / steps,
                   extra is not None and not math.isfinite(values[-1]))


def look_closer(reading: Reading) -> list[torch.Tensor]:
    """The parameters whose gradients truly are not finite. Norms that overflowed are redone."""
    for number, (parameter, norm) in enumerate(zip(reading.parameters, reading.norms)):
        if not math.isfinite(norm) and parameter.grad is not None:
            reading.norms[number] = float(_values(parameter.grad).abs().double().norm())
    return [parameter for parameter, norm in zip(reading.parameters, reading.norms)
            if not math.isfinite(norm)]
