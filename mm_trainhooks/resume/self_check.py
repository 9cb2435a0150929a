"""Compares the live weights and optimizers with those of a checkpoint."""
from __future__ import annotations

from typing import Any, Container, Mapping, Sequence

import torch

from ..base.contents import dense_values, has_values


def _differs(live: Any, saved: Any) -> bool:
    if not isinstance(saved, torch.Tensor) or not has_values(saved):
        return live is None and saved is not None
    if not isinstance(live, torch.Tensor):
        return saved.numel() != 1 or live != saved.item()  # old torch counts steps in an int
    if not has_values(live):
        return False
    live, saved = dense_values(live), dense_values(saved).to(live.device, live.dtype)
    if live.numel() != saved.numel():
        return True
    saved = saved.reshape(live.shape)
    return not (torch.equal(live, saved) or ((live == saved) | (live != live) & (saved != saved))
                .all())


def differing_weights(model: torch.nn.Module, saved: Mapping[str, Any],
                      exempt: Container[str]) -> list[str]:
    return [name for name, live in model.state_dict().items()
            if name in saved and name not in exempt and _differs(live, saved[name])]


def differing_optimizers(optimizers: Sequence[Any], saved: Sequence[Any]) -> list[str]:
    names = []
    for optimizer, state in zip(optimizers, saved):
        if hasattr(optimizer, 'consolidate_state_dict'):
            continue  # ZeRO keeps only its shard
        live = optimizer.state_dict().get('state', {})
        names += [f"the optimizer's {key} for parameter {number}"
                  for number, values in state.get('state', {}).items()
                  if number in live or isinstance(number, int) and number < 2**24  # not an id
                  if isinstance(values, Mapping) for key, value in values.items()
                  if _differs(live.get(number, {}).get(key), value)]
    return names
