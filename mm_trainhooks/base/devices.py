"""Where a model lives."""
from __future__ import annotations

import torch

ACCELERATOR_TYPES = {'cuda'}  # the tests add a simulated one


def on_accelerator(device: torch.device) -> bool:
    """Whether `torch.cuda` serves this device."""
    return device.type in ACCELERATOR_TYPES


def gpu_or_none(device: torch.device) -> torch.device | None:
    return device if on_accelerator(device) else None


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if on_accelerator(device) else None
