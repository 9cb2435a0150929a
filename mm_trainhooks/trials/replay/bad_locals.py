"""Shows what was not finite where a step raised: an assigner, for one, is no module."""
from __future__ import annotations

import traceback
from typing import Any, Iterator

import numpy as np
import torch

from ...base.contents import has_values, leaves
from .nan_source import Range

_MOST_IN_A_FRAME = 6


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, (float, np.floating, np.ndarray)) and np.asarray(value).dtype.kind == 'f':
        return torch.from_numpy(np.array(value, dtype=np.result_type(value, np.float32).name))
    return value if isinstance(value, torch.Tensor) and has_values(value) else None


def _bad(names: dict[str, Any], seen: set[int]) -> Iterator[str]:
    for name, local in names.items():
        for path, value in leaves(local, name) if name != 'self' else ():
            tensor = None if id(value) in seen else _as_tensor(value)
            if tensor is not None and Range.of(tensor).level:
                seen.add(id(value))
                yield f'{path}: {Range.of(tensor)}'


def describe(error: Exception, plumbing: tuple[str, ...]) -> list[str]:
    """Each value once, in the outermost frame that holds it, which is where it was made or got."""
    lines: list[str] = []
    seen: set[int] = set()
    for frame, number in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        found = [] if code.co_filename.startswith(plumbing) else list(_bad(frame.f_locals, seen))
        if found:
            lines += [f'Not finite in {code.co_name} ({code.co_filename}:{number}):',
                      *(f'  {each}' for each in found[:_MOST_IN_A_FRAME])]
        if len(found) > _MOST_IN_A_FRAME:
            lines.append(f'  and {len(found) - _MOST_IN_A_FRAME} more')
    return lines
