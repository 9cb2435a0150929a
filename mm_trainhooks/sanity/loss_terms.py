"""Finds loss terms that have no gradient, and losses that are left out of the total."""
from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch.autograd.function import BackwardCFunction

from ..run.probe import StepProbe
from ..run.protocol import Run
from .check import FEW_STEPS, MANY_STEPS, Check, Messages, is_named_as_a_teacher, optimized

_LOOKS = 3  # at the graph behind an output
# Operations that losses are made of, by the names of their nodes in the graph.
_OF_A_LOSS = re.compile('Loss|Entropy|KlDiv|Log|Pow|Abs|Norm|Relu|Clamp|Softplus|Rsub')
# Outputs are often logged without a detach(). These words in a key suggest that.
_OF_A_METRIC = re.compile(
    'acc|iou|psnr|ssim|snr|err|mae|rmse|epe|score|metric|norm|mean|std|var|avg|max|min|entropy|'
    'ppl|perplexity|prob|conf|logit|scale|temp|weight|sigma|ratio|rate|sim|stat|log|debug|monitor|'
    'dist(?!il)|diff|cos')


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in (value if isinstance(value, (list, tuple)) else [value])
            if isinstance(each, torch.Tensor)]


def _terms(probe: StepProbe) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """Yields the outputs of this step. Those of a pass that is only logged are left out."""
    for outputs in probe.terms:
        terms = [(str(key), _tensors(value)) for key, value in outputs.items()] if isinstance(
            outputs, Mapping) else []
        if any(each.requires_grad for _, tensors in terms for each in tensors):
            yield from terms


def _graph(tensors: Iterable[torch.Tensor], known: Any = ()) -> set[Any]:
    """Returns the nodes of autograd behind the tensors, without those behind `known` ones."""
    nodes, queue = set(), [tensor.grad_fn for tensor in tensors]
    while queue:
        node = queue.pop()
        if node is not None and node not in nodes and node not in known:
            nodes.add(node)
            queue += [each for each, _ in node.next_functions]
    return nodes


def _can_train(tensors: list[torch.Tensor], run: Run) -> bool:
    """`torch.tensor(value, requires_grad=True)` has a gradient, which ends at that tensor."""
    nodes = _graph(tensors)
    ends = [*(node.variable for node in nodes if hasattr(node, 'variable')),
            *(tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf)]
    # A custom function, such as that of activation checkpointing, can hide parameters.
    return any(isinstance(node, BackwardCFunction) for node in nodes) or any(
        isinstance(end, torch.nn.Parameter) or id(end) in optimized(run) for end in ends)


def _may_come_from_a_frozen_head(key: str, model: torch.nn.Module) -> bool:
    """A head that is frozen on purpose, with all before it, still returns its losses."""
    words = set(re.findall('[a-z]{3,}', key.lower())) - {'loss'}
    for path, module in model.named_modules():
        name, learns = path.rpartition('.')[2], [each.requires_grad for each in module.parameters()]
        if learns and not any(learns) and not is_named_as_a_teacher(path) and (
                'head' in name or hasattr(type(module), 'loss') or words & set(name.split('_'))):
            return True
    return False


class ConstantLoss(Check):
    """A head may return a plain zero for a batch without positives, so only other values count."""

    name = 'constant_loss'
    patience = MANY_STEPS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._probe = self.run.shared(StepProbe)
        self._had_gradient: set[str] = set()
        self._model_learns = False
        self._unread: dict[str, list[Any]] = defaultdict(list)  # reading would wait
        self._values: dict[str, set[float]] = defaultdict(set)

    def on_step_outputs(self) -> None:
        for key, tensors in _terms(self._probe):
            if 'loss' in key and key not in self._had_gradient and tensors:
                if _can_train(tensors, self.run):
                    self._had_gradient.add(key)
                elif len(self._unread[key]) < MANY_STEPS and len(self._values[key]) < FEW_STEPS:
                    self._unread[key].append(sum(each.detach().float().mean() for each in tensors))

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._had_gradient and not self._model_learns:
            self._model_learns = any(each.grad is not None for group in optimizer.param_groups
                                     for each in group['params'])

    def judge(self, reports: list[Any]) -> Messages:
        if self._model_learns and not self._had_gradient:
            return {}  # the step hands the gradients on by itself, as gradient caching does
        while self._unread:
            key, unread = self._unread.popitem()
            self._values[key].update(each for each in map(float, unread) if abs(each) > 0)
        return {key: (f'The loss term {key!r} has no gradient, so it is logged but trains '
                      'nothing. Look for a detach(), item(), argmax or new tensor on its way from '
                      "the model. If it is only for the log, take 'loss' out of its key.")
                for key, values in self._values.items()
                if len(values) >= FEW_STEPS // 2 and key not in self._had_gradient
                and not _may_come_from_a_frozen_head(key, self.run.model)}


class UnsummedLoss(Check):
    name = 'unsummed_loss'
    patience = MANY_STEPS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._probe = self.run.shared(StepProbe)
        self._looks: Counter[str] = Counter()
        self._cleared: set[str] = set()

    def on_step_outputs(self) -> None:
        terms = list(_terms(self._probe))
        others = [(key, tensors) for key, tensors in terms
                  if 'loss' not in key and key not in self._cleared and self._looks[key] < _LOOKS
                  and any(tensor.grad_fn for tensor in tensors)]
        totals = _tensors(self._probe.totals)
        if not others or not any(total.grad_fn for total in totals):
            return
        summed = _graph([*totals, *(each for key, its in terms if 'loss' in key for each in its)])
        for key, tensors in others:
            self._looks[key] += 1
            if not self._is_a_loss(key, _graph(tensors, summed)):
                self._cleared.add(key)

    @staticmethod
    def _is_a_loss(key: str, own_nodes: set[Any]) -> bool:
        """`own_nodes` are the operations behind this output that the total does not depend on."""
        if own_nodes and 'loss' in key.lower():
            return True
        if not any(_OF_A_LOSS.search(type(node).__name__) for node in own_nodes):
            return False
        has_own_parameters = any(hasattr(node, 'variable') for node in own_nodes)
        return has_own_parameters or not _OF_A_METRIC.search(key.lower())

    def judge(self, reports: list[Any]) -> Messages:
        return {key: (f"The output {key!r} is computed like a loss, but only keys that contain "
                      "'loss' are summed. So it is logged but trains nothing. Rename it to "
                      f"'loss_{re.sub('_?loss_?', '', key.lower())}'. If it is only for the log, "
                      'detach it.')
                for key, looks in self._looks.items()
                if looks >= _LOOKS and key not in self._cleared}
