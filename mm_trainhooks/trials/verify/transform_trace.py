"""Finds the transform whose result depends on more than its input and the global generators."""
from __future__ import annotations

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch

from ...base.contents import digest


@dataclass(frozen=True)
class TransformTrace:
    """For `pipelines.watch`: notes what went into each call, and what came out."""

    folder: Path

    def __call__(self, name: str, path: str, transform: Callable[..., Any], /, *args: Any,
                 **kwargs: Any) -> Any:
        given = digest([args, kwargs, hash(random.getstate()[1]), np.random.get_state(),
                        torch.get_rng_state()])
        result = transform(*args, **kwargs)
        with open(self.folder / f'transforms_{os.getpid()}.jsonl', 'a') as trace:
            trace.write(json.dumps([f'{name} ({path})', given, digest(result)]) + '\n')
        return result


def _calls(folder: Path) -> Iterator[list[str]]:
    for path in sorted(folder.glob('transforms_*.jsonl')):
        yield from map(json.loads, path.read_text().split('\n')[:-1])  # workers get killed


def unrepeatable_transforms(one: Path, other: Path) -> list[str]:
    """Names the transforms that gave two results for one input and one generator state."""
    results = {(label, given): result for label, given, result in _calls(one)}
    labels = list(dict.fromkeys(label for label, given, result in _calls(other)
                                if results.get((label, given), result) != result))

    def wraps(outer: str, inner: str) -> bool:
        return outer.rpartition(' ')[2][:-1] + '[' in inner

    return [label for label in labels if not any(wraps(label, inner) for inner in labels)]
