"""Every use of a private attribute of torch in this package, with its reason."""
from __future__ import annotations

import sys

import torch


def has_compiled() -> bool:
    """Whether torch.compile has worked in this process. No public call tells."""
    return any(getattr(sys.modules.get('torch._dynamo.utils'), 'counters', {}).values())


def is_batch_norm(module: torch.nn.Module) -> bool:
    """torch's and MMCV's BatchNorm layers have no public base class, but all have this buffer."""
    return isinstance(module._buffers.get('running_mean'), torch.Tensor)
