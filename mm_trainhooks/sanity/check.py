"""What all checks have in common."""
from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Dict

import torch

from ..base.contents import has_values
from ..checkpoints.weights import unwrapped_modules
from ..run.events import Step
from ..run.protocol import Run

FEW_STEPS, MANY_STEPS = 10, 100  # checks are judged after this many steps of a launch

Messages = Dict[str, str]  # by subject, which stays the same when the details of a message change


@dataclass
class Launch:
    """What the checks know about this launch. The steps are counted alike on all ranks."""

    first: int  # iterations that were finished before it
    length: int  # steps that it has to train
    in_eval_mode: list[torch.nn.Module]  # before the loop first called `model.train()`
    stored: dict[str, Any] = field(default_factory=dict)  # the contents of `sanity.json`
    steps: int = 0

    @property
    def finished(self) -> bool:
        return self.steps >= self.length


class Check:
    """Looks for one kind of mistake. It is built just before the first step of a launch.

    A check enters no collective, changes nothing and draws no random number. If it raises, it is
    dropped, and training goes on. To compare ranks, it sets `on_all_ranks` and has a `report`.
    """

    name: str
    on_all_ranks = False  # otherwise it exists on rank 0 only
    patience = 0  # the steps that it needs before it can say that a mistake is gone

    def __init__(self, run: Run, launch: Launch) -> None:
        self.run, self.launch = run, launch
        self.found: Messages = {}
        self.has_news = False  # asks to be judged after this step. Not for `on_all_ranks`.

    @property
    def is_sure(self) -> bool:
        """Whether a finding of an earlier launch is fixed, if `judge` no longer returns it."""
        steps = self.launch.steps
        return steps >= self.patience or (self.launch.finished and steps >= FEW_STEPS)

    def report(self) -> Any:
        """Returns plain data about this rank, for `judge`."""

    def judge(self, reports: list[Any]) -> Messages:
        """On rank 0: returns all the mistakes that are now known."""
        return self.found

    def on_step_begin(self, step: Step) -> None: ...

    def on_train_step(self) -> None:
        """The hooks of `before_train_iter` are done, and the model is next."""

    def on_step_outputs(self) -> None: ...

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are complete, and the optimizer is about to step."""

    def on_step_end(self) -> None: ...
    def on_epoch_end(self) -> None: ...
    def on_validation_begin(self) -> None: ...
    def on_validation_batch(self, more: bool) -> None: ...

    def close(self) -> None:
        """Takes back whatever it has attached to the model."""


def parameters_of(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, torch.Tensor]]:
    """Returns each parameter that has values, once, with the layer that holds it."""
    found = {}
    for path, module in reversed(list(unwrapped_modules(model).items())):
        for name, parameter in reversed(list(module.named_parameters(recurse=False))):
            if has_values(parameter) and parameter.numel() and not parameter.is_sparse:
                found[id(parameter)] = f'{path}.{name}'.lstrip('.'), (module, parameter)
    return dict(reversed(list(found.values())))


def is_named_as_a_teacher(path: str) -> bool:
    """A name is only a hint, so this may excuse a layer and never accuses one."""
    return re.search(r'teacher|(?<![a-z])ema(?![a-z])|momentum|target', path.lower()) is not None


def optimized(run: Run) -> set[int]:
    """Returns the ids of all parameters in the run's optimizers."""
    return {id(parameter) for optimizer in run.optimizers for group in optimizer.param_groups
            for parameter in group['params']}


def sample_of(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Returns at most `count` values, evenly spread, on the tensor's device."""
    values = tensor.detach().reshape(-1)
    return values[::(len(values) // count - 1) | 1 if len(values) > count else 1][:count]
