"""Which parameters the loss reaches, and which of them can learn."""
from __future__ import annotations

from typing import Any, Callable, Collection, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from ..base import torch_internals
from ..run.protocol import Run
from .naming import by_module, name_ranks, name_samples

# Zero-initialised layers hold back the gradients of those before them for the first few updates.
EVIDENCE = 10
_FREEZE = 'freeze them with requires_grad_(False)'
_FLAG = 'find_unused_parameters=True'


class GradientError(RuntimeError):
    """Training cannot go on with these gradients."""


def _owned(wrapper: DistributedDataParallel) -> set[int]:
    return {id(parameter) for name, parameter in wrapper.module.named_parameters()
            if parameter.requires_grad and name not in wrapper.parameters_to_ignore}


class GradientUse:
    """Build it before any hook freezes or thaws a parameter: DDP doesn't follow that either.

    `.grad` cannot say what a step reached. It outlives the step under accumulation and before
    torch 2, and DDP fills it in from other ranks. So each parameter gets a hook.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.parameters: dict[str, torch.nn.Parameter] = {}
        self.names: dict[int, str] = {}  # by id
        self.reached: dict[str, None] = {}  # in this step, in the order of backward
        self.steps = 0
        self._handles: dict[int, Any] = {}
        self._stale = True
        self._ever_reached: set[str] = set()
        self._ever_missed: set[str] = set()
        self._zero_updates: dict[str, int] = {}  # of those that never had any other gradient
        self._reported: set[tuple[str, str]] = set()
        self.known_outside: set[int] = set()  # the ids of those that a sanity check has named
        wrappers = [module for module in run.wrapped_model.modules()
                    if isinstance(module, DistributedDataParallel) and hasattr(module, 'reducer')]
        self._searches = any(wrapper.find_unused_parameters for wrapper in wrappers)
        self._strict = [(wrapper, _owned(wrapper)) for wrapper in wrappers if not (
            wrapper.find_unused_parameters or getattr(wrapper, 'static_graph', False))]

    @property
    def trainable(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def begin_step(self) -> None:
        self.reached.clear()
        if self._stale:
            self._take_stock()

    def _take_stock(self) -> None:
        found = dict(self._run.model.named_parameters())
        known, self.parameters = self.parameters, {
            name: parameter for name, parameter in found.items()
            if not torch.nn.parameter.is_lazy(parameter)}
        self._stale = len(found) > len(self.parameters)
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        for name, parameter in known.items():
            if self.parameters.get(name) is not parameter:
                self._zero_updates.pop(name, None)
                if id(parameter) in self._handles:
                    self._handles.pop(id(parameter)).remove()
        for name, parameter in self.parameters.items():
            if id(parameter) not in self._handles and (
                    parameter.is_floating_point() or parameter.is_complex()):
                # A frozen parameter takes no hook, but keeps one for the day that it thaws.
                trainable = parameter.requires_grad
                self._handles[id(parameter)] = parameter.requires_grad_().register_hook(
                    self._marker(name))
                parameter.requires_grad_(trainable)
                self._zero_updates[name] = 0

    def _marker(self, name: str) -> Callable[[Any], None]:
        run, reached = self._run, self.reached

        def mark(gradient: Any) -> None:
            if run.step is not None:
                reached[name] = None

        return mark

    def note_norms(self, parameters: Sequence[torch.Tensor], norms: Sequence[float]) -> None:
        counts = self._zero_updates
        if counts:
            for parameter, norm in zip(parameters, norms):
                name = self.names.get(id(parameter))
                if name in counts and name in self.reached:
                    if norm:
                        del counts[name]
                    else:
                        counts[name] += 1

    def _missed(self) -> list[str]:
        reached = self.reached
        if len(reached) == len(self.parameters):
            return []
        # A GAN's optimizers take turns, and DDP waits only for the part whose turn it is.
        owned = [{id(each) for group in optimizer.param_groups for each in group['params']}
                 for optimizer in self._run.optimizers]
        active = {id(self.parameters[name]) for name in reached}
        resting = set().union(*(each for each in owned if len(owned) > 1 and not each & active))
        return [name for name, parameter in self.parameters.items()
                if name not in reached and parameter.requires_grad and id(parameter) not in resting]

    def end_step(self) -> None:
        if self.reached:
            self.steps += 1
            self._ever_reached.update(self.reached)
            self._ever_missed.update(self._missed())

    def check_ddp_can_finish(self, updating: bool) -> None:
        """Uses no collective: the other ranks may be stuck in their backward pass."""
        if not self._strict or len(self.reached) == len(self.parameters):
            return
        reached = {id(self.parameters[name]) for name in self.reached}
        for wrapper, owned in self._strict:
            # That flag is what DDP leaves behind of a forward pass outside `no_sync`.
            reduces = updating or wrapper.require_forward_param_sync
            missed = owned - reached
            if reduces and missed and missed != owned and (
                    torch_internals.may_be_reducing(wrapper)):
                raise GradientError(self._explain_stall(
                    [name for key, name in self.names.items() if key in missed]))

    def _explain_stall(self, missed: list[str]) -> str:
        run = self._run
        assert run.step is not None
        if self._ever_reached.intersection(missed):
            advice = (f'Earlier steps reached them, so set {_FLAG}, or let them enter the loss in '
                      'every step, if only with a weight of zero.')
        else:
            advice = (f'If no step needs them, {_FREEZE} in __init__, or remove them. If some '
                      f'steps do, set {_FLAG}.')
        return (f'DDP cannot finish {run.step.position.advanced()}, because on rank '
                f'{run.ranks.rank} these parameters got no gradient: '
                f'{by_module(missed, [*self.trainable, *missed])}. {advice} '
                f'Samples: {name_samples(run.step)}.')

    def report(self, least_steps: int) -> None:
        """Every rank must call. Rank 0 logs what it hasn't yet."""
        run, trainable = self._run, self.trainable
        self._stale = True
        optimised = {id(parameter) for optimizer in run.optimizers
                     for group in optimizer.param_groups for parameter in group['params']}
        optimised |= self.known_outside
        missed = [name for name in trainable
                  if name in self._ever_missed and self.steps >= least_steps]
        findings = run.ranks.gather({
            'missed': missed,
            'never': [name for name in missed if name not in self._ever_reached],
            'zero': [name for name in trainable if self._zero_updates.get(name, 0) >= EVIDENCE],
            'outside': [name for name in trainable if name in self._ever_reached
                        and id(self.parameters[name]) not in optimised]})
        if run.ranks.is_main:
            self._log(findings, enough=self.steps >= max(least_steps, EVIDENCE))

    def _log(self, findings: list[dict[str, list[str]]], enough: bool) -> None:
        def on_all_ranks(kind: str) -> set[str]:
            return set.intersection(*(set(each[kind]) for each in findings))

        never = on_all_ranks('never')
        sometimes = {name for each in findings for name in each['missed']} - never
        new = {name for name in sometimes if ('sometimes', name) not in self._reported}
        ranks = [rank for rank, each in enumerate(findings) if new.intersection(each['missed'])]
        size = len(findings)
        self._warn('never', never,
                   f'got no gradient in {self.steps} steps on {name_ranks(range(size), size)}',
                   f'If that is meant, {_FREEZE} or remove them; otherwise connect them to the '
                   f'loss. As they are, DDP needs {_FLAG}, which slows every step.')
        self._warn('sometimes', sometimes,
                   f'get a gradient only in some steps on {name_ranks(ranks, size)}',
                   f'DDP needs {_FLAG} for that, unless they enter the loss in every step, if '
                   'only with a weight of zero.')
        self._warn('zero', on_all_ranks('zero'), 'have had a gradient of exactly zero every time',
                   'Look for a loss weight of 0 or a dead activation; if that is meant, '
                   f'{_FREEZE}.')
        self._warn('outside', on_all_ranks('outside'), 'get gradients but are in no optimizer',
                   'They will never learn. Create them before the optimizer is built, or '
                   f'{_FREEZE}.')
        if self._searches and enough and not never and not sometimes:
            self._searches = False
            self._run.say(f'GradChecker: {_FLAG} seems unneeded: every trainable parameter got a '
                          f'gradient in each of {self.steps} steps, on every rank. Unless a branch '
                          'is rarer than that, steps will be faster without it.')

    def _warn(self, kind: str, names: Collection[str], what: str, advice: str) -> None:
        new = [name for name in self.parameters
               if name in names and (kind, name) not in self._reported]
        if new:
            self._reported.update((kind, name) for name in new)
            self._run.warn(f'GradChecker: these parameters {what}: '
                           f'{by_module(new, self.trainable)}. {advice}')

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
