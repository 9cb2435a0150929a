"""What the config asks of training, whichever stack reads it."""
from __future__ import annotations

import ast
import math
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlparse

import torch

from ..base.arguments import is_url
from ..data import stock_samplers
from ..run.protocol import Run

_MODEL_ZOOS = {'torchvision': 'get_torchvision_models', 'modelzoo': 'get_torchvision_models',
               'open-mmlab': 'get_external_models', 'openmmlab': 'get_external_models',
               'mmcls': 'get_mmcls_models'}


class Stage(NamedTuple):
    """A part of the learning rate's schedule. It counts epochs or iterations, from 0."""

    name: str
    # 'warm-up', 'decay' (smooth), 'steps' (at milestones), or 'other' for an unknown shape.
    kind: str
    by_epoch: bool
    end: float  # when its last change is made
    first_change: float = 0
    switched_off: float = math.inf  # MMEngine's `end`


class Recipe(ABC):
    """Each stack implements this."""

    optimizer_key: str  # the section of the config that builds the optimizers
    accumulation_setting: str  # how to ask for {} steps of accumulation
    own_seed_setting: str  # how to give each rank another seed

    def __init__(self, run: Run) -> None:
        self._run = run
        # As the config has them. Some hooks change both while the run trains.
        self.batch_size = stock_samplers.batch_size(run.loader)
        self.accumulation = self._accumulation()

    @abstractmethod
    def setting(self, key: str) -> Any:
        """Returns a top-level value of the config, or None if that is not known."""

    @abstractmethod
    def _accumulation(self) -> int:
        """Returns the number of batches in one update."""

    @abstractmethod
    def accumulation_in(self, config_text: str) -> int:
        """Returns the same for the config that a checkpoint holds."""

    @property
    @abstractmethod
    def schedules(self) -> list[list[Stage]]:
        """The stages of each optimizer's learning rate."""

    @abstractmethod
    def _model_zoo(self, function: str) -> dict[str, str]:
        """Calls this function of the stack, which lists the URLs of pretrained models."""

    def local_file(self, name: str) -> Path | None:
        """Returns the file from which the stack takes these weights. Nothing is downloaded."""
        scheme, _, rest = name.partition('://')
        if scheme in _MODEL_ZOOS:
            name = self._model_zoo(_MODEL_ZOOS[scheme]).get(rest, name)
        if name.startswith(('http://', 'https://')):
            name = os.path.join(torch.hub.get_dir(), 'checkpoints',
                                os.path.basename(urlparse(name).path))
        path = os.path.expanduser(name)
        return Path(path) if not is_url(name) and os.path.isfile(path) else None


def setting_in(config_text: str, key: str) -> Any:
    """Returns a top-level value of a dumped config. The text is parsed, and never run."""
    try:
        statements = ast.parse(config_text).body
    except (SyntaxError, ValueError):
        return None
    return next((_value(each.value) for each in reversed(statements) if isinstance(each, ast.Assign)
                 and getattr(each.targets[0], 'id', None) == key), None)


def _value(node: Any) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
        given = _value(node.args[0]) if node.args else None
        return {**(given if isinstance(given, dict) else {}),
                **{word.arg: _value(word.value) for word in node.keywords}}
    if isinstance(node, ast.Dict):
        return {str(_value(key)): _value(value) for key, value in zip(node.keys, node.values)}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
