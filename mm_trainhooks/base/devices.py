"""Where a model lives. Only this file asks torch for the module of a device."""
from __future__ import annotations

from typing import Any

import torch

ACCELERATOR_TYPES = {'cuda'}  # the tests add a simulated one


def on_accelerator(device: torch.device) -> bool:
    """Whether `torch.cuda` serves this device, with its streams, events and pinned memory."""
    return device.type in ACCELERATOR_TYPES


def _function(device: torch.device | None, name: str) -> Any:
    """From the device's own module, such as `torch.cuda`, `torch.npu` or `torch.mlu`, or None."""
    if device is None or device.type == 'cpu':
        return None
    return getattr(getattr(torch, 'cuda' if on_accelerator(device) else device.type, None), name,
                   None)


def _seeder(device: torch.device | None) -> Any:
    # The model need not be on the current device: `--gpu-id 1` moves it and selects nothing.
    return _function(device, 'manual_seed_all') or _function(device, 'manual_seed')


def seed(device: torch.device | None, number: int) -> None:
    seeder = _seeder(device)
    if seeder:
        seeder(number)


def generator_state(device: torch.device | None) -> torch.Tensor | None:
    get = _function(device, 'get_rng_state')
    return get(device) if get else None


def set_generator_state(device: torch.device | None, state: torch.Tensor | None) -> None:
    put = _function(device, 'set_rng_state')
    if put and state is not None:
        put(state, device)


def inexact_reasons(device: torch.device) -> list[str]:
    """Why a resume may not be bit-exact on a device that is neither the CPU nor CUDA."""
    if device.type == 'cpu' or on_accelerator(device):
        return []
    kind, reasons = device.type, []
    if not _seeder(device):
        reasons.append(f'torch.{kind} has no manual_seed, so each launch may repeat the random '
                       'numbers of that device, as in dropout')
    if not (_function(device, 'get_rng_state') and _function(device, 'set_rng_state')):
        reasons.append(f'the random generator of torch.{kind} cannot be saved')
    if not torch.are_deterministic_algorithms_enabled():
        reasons.append(f'the kernels of torch.{kind} are not set to be deterministic')
    return reasons


def gpu_or_none(device: torch.device) -> torch.device | None:
    """Any device but the CPU counts."""
    return None if device.type == 'cpu' else device


def gpu_name(device: torch.device) -> str | None:
    name = _function(device, 'get_device_name')
    return name(device) if name else None
