"""Where a model lives."""
import torch


def on_accelerator(device: torch.device) -> bool:
    """Whether `torch.cuda` serves this device."""
    return device.type == 'cuda'
