"""Finds the module and the line in which a step first made a NaN or an infinity.

Not each one is a fault: attention masks hold infinities, and losses mask NaN targets. So a value
counts only if it reaches the loss, and a gradient only if it reaches a parameter.
"""
from __future__ import annotations

import linecache
import math
import pdb
import re
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Iterable, NamedTuple

import torch

from ...base.contents import dense_values, has_values, tensors_in
from ..module_calls import Call, CallTracer

FINITE, INFINITE, NAN = range(3)
_WORDS = {INFINITE: 'an infinity', NAN: 'a NaN'}
_MOST_TENSORS_SHOWN = 6


class Range(NamedTuple):
    form: str
    low: float = math.nan  # of the finite values
    high: float = math.nan
    nans: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Range:
        form = f'{str(tensor.dtype).rpartition(".")[2]}{list(tensor.shape)}'
        values = dense_values(tensor)
        values = values.abs() if values.is_complex() else values
        if not values.numel():
            return cls(form)
        values = values if values.dtype == torch.float64 else values.float()
        low, high = float(values.min()), float(values.max())
        if math.isfinite(low) and math.isfinite(high):
            return cls(form, low, high)
        nans, infinities = int(values.isnan().sum()), int(values.isinf().sum())
        return cls.of(values[values.isfinite()])._replace(form=form, nans=nans,
                                                          infinities=infinities)

    @property
    def level(self) -> int:
        return NAN if self.nans else INFINITE if self.infinities else FINITE

    def __str__(self) -> str:
        parts = [] if math.isnan(self.low) else [f'from {self.low:.4g} to {self.high:.4g}']
        parts += [f'{count} {word}' for count, word in ((self.nans, 'NaN'),
                                                        (self.infinities, 'infinite')) if count]
        return ', '.join([self.form, *parts])


def _worst(ranges: Iterable[Range]) -> int:
    return max((each.level for each in ranges), default=FINITE)


class Line(NamedTuple):
    ordinal: int  # among the lines that its call has run, from 1
    file: str
    number: int
    tensors: dict[str, Range]  # the local ones, before it ran


class _Bad(NamedTuple):
    tensor: torch.Tensor
    level: int


@dataclass
class _Progress:
    inputs: dict[str, Range]
    arguments: list[_Bad]
    earlier_origins: int
    known: list[_Bad]  # which came in, as arguments or from calls inside, or are accounted for
    line: Line | None = None
    locals: dict[int, tuple[_Bad, Line | None]] = field(default_factory=dict)  # and who made them


@dataclass(eq=False)
class NaNSource:
    call: Call
    inputs: dict[str, Range]
    line: Line | None
    results: dict[str, Range]
    operation: str | None = None  # of the backward pass
    incoming: dict[str, Range] = field(default_factory=dict)
    bad: list[_Bad] = field(default_factory=list)

    @property
    def level(self) -> int:
        return _worst(self.results.values())

    @property
    def place(self) -> str:
        return f'{self.call}, in {self.operation}' if self.operation else str(self.call)

    def describe(self) -> list[str]:
        direction = 'backward' if self.operation else 'forward'
        lines = [f'The {direction} pass made {_WORDS[self.level]} in {self.place}.']
        used = {}
        if self.line is not None:
            source = linecache.getline(self.line.file, self.line.number).strip()
            lines += [f'  {self.line.file}:{self.line.number}', f'    {source}']
            used = {name: each for name, each in self.line.tensors.items()
                    if name in re.findall(r'(?<![\w.])\w+', source)
                    and str(each) != str(self.inputs.get(name))}
        weights = {name: Range.of(parameter)
                   for name, parameter in self.call.module.named_parameters(recurse=False)}
        results = {name: each for name, each in self.results.items() if each.level}
        for label, ranges in (('input', self.inputs), ('parameter', weights), ('local', used),
                              ('incoming', self.incoming), ('result', results)):
            lines += [f'  {f"{label} {name}".strip()}: {each}'
                      for name, each in list(ranges.items())[:_MOST_TENSORS_SHOWN]]
            if len(ranges) > _MOST_TENSORS_SHOWN:
                lines.append(f'  and {len(ranges) - _MOST_TENSORS_SHOWN} more')
        return lines


class NaNSourceFinder(CallTracer):
    """Run one step between `start` and `stop`, then ask for `origins`."""

    follows_lines = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.bad_losses: list[str] = []
        self._progress: dict[Call, _Progress] = {}
        self._measured: dict[int, tuple[Any, Range]] = {}
        self._forward: list[NaNSource] = []
        self._absorbed: dict[int, _Bad] = {}  # went into a call whose results were finite
        self._backward: list[tuple[Any, NaNSource]] = []
        self._bad_edges: dict[Any, list[Any]] = {}  # has every node of the graph seen so far
        self._sent: dict[Any, int] = {}  # the worst that other nodes have passed to each

    def origins(self, raised: bool) -> list[NaNSource]:
        """The first one, and where an infinity then became a NaN."""
        found = [origin for origin in self._forward
                 if any(id(each.tensor) not in self._absorbed for each in origin.bad)]
        if self.bad_losses:
            found = found or self._forward
        elif not (raised and found):
            found = [origin for node, origin in self._backward if self._reaches_parameter(node)]
        worse = [each for each in found if each.level > found[0].level]
        return found[:1] + worse[:1]

    def enter(self, call: Call, arguments: dict[str, Any]) -> None:
        tensors = dict(tensors_in(arguments))
        inputs = {name: self._measure(tensor) for name, tensor in tensors.items()}
        if call.caller is not None:
            self._hand_over(call.caller, tensors, inputs, 'passed on as ')
        bad = _bad(tensors, inputs)
        self._progress[call] = _Progress(inputs, bad, len(self._forward), list(bad))

    def line(self, call: Call, frame: FrameType) -> None:
        progress = self._progress[call]
        tensors = {name: value for name, value in frame.f_locals.items()
                   if isinstance(value, torch.Tensor) and has_values(value)}
        ranges = {name: self._measure(tensor, again=False) for name, tensor in tensors.items()}
        self._watch_backward(call, tensors.values())
        for each in _bad(tensors, ranges):
            progress.locals.setdefault(id(each.tensor), (each, progress.line))
        progress.line = Line(progress.line.ordinal + 1 if progress.line else 1,
                             frame.f_code.co_filename, frame.f_lineno, ranges)

    def leave(self, call: Call, result: Any) -> None:
        tensors = dict(tensors_in(result))
        if call.caller is None:  # train_step, whose other results are only logged
            tensors = {name: tensor for name, tensor in tensors.items() if 'loss' in name}
        ranges = {name: self._measure(tensor) for name, tensor in tensors.items()}
        self._hand_over(call, tensors, ranges)
        progress, bad = self._progress.pop(call), _bad(tensors, ranges)
        if tensors and not bad:
            del self._forward[progress.earlier_origins:]
            if any(tensor.is_floating_point() for tensor in tensors.values()):
                self._absorbed.update({id(each.tensor): each for each in progress.arguments})
        if call.caller is None:
            self.bad_losses += [name for name, each in ranges.items() if each.level]
        else:
            self._progress[call.caller].known += bad

    def _level(self, bad: Iterable[_Bad]) -> int:
        """Infinities that a call has absorbed are a mask, and explain nothing after it."""
        return max((each.level for each in bad
                    if each.level == NAN or id(each.tensor) not in self._absorbed), default=FINITE)

    def _measure(self, tensor: torch.Tensor, again: bool = True) -> Range:
        """Locals are measured once. At a call they are measured again, for changes in place."""
        known = self._measured.get(id(tensor))
        if again or known is None or known[0]() is not tensor:
            known = self._measured[id(tensor)] = weakref.ref(tensor), Range.of(tensor)
        return known[1]

    def _hand_over(self, call: Call, tensors: dict[str, torch.Tensor], ranges: dict[str, Range],
                   label: str = '') -> None:
        """These tensors leave the code of `call`, as its results or as arguments."""
        progress, bad = self._progress[call], _bad(tensors, ranges)
        self._watch_backward(call, tensors.values())
        level = self._level(bad)
        if level > self._level(progress.known):
            progress.known += bad
            line = next((line for each, line in progress.locals.values()
                         if line is not None and self._level([each]) == level), progress.line)
            results = {label + name: each for name, each in ranges.items()}
            self._forward.append(NaNSource(call, progress.inputs, line, results, bad=bad))

    def _watch_backward(self, call: Call, tensors: Iterable[torch.Tensor]) -> None:
        """Nodes of the graph that are new were made by the line that `call` has just run."""
        progress = self._progress[call]
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._bad_edges and not hasattr(node, 'variable'):
                self._bad_edges[node] = []
                node.register_hook(self._checker(node, call, progress.inputs, progress.line))
                nodes += [following for following, _ in node.next_functions]

    def _checker(self, node: Any, call: Call, inputs: dict[str, Range], line: Line | None) -> Any:
        def check(results: Any, incoming: Any) -> None:
            ranges = [(following, Range.of(gradient))
                      for (following, _), gradient in zip(node.next_functions, results)
                      if following is not None and gradient is not None]
            bad = [(following, each) for following, each in ranges if each.level]
            if not bad:
                return
            self._bad_edges[node] = [following for following, _ in bad]
            given = _gradients(Range.of(each) for each in incoming if each is not None)
            made = _gradients(each for _, each in bad)
            for following, each in bad:
                self._sent[following] = max(self._sent.get(following, FINITE), each.level)
            if _worst(given.values()) > self._sent.get(node, FINITE):
                place = f'a tensor hook or a sum of gradients, before {type(node).__name__}'
                self._backward.append((node, NaNSource(call, inputs, line, given, place)))
            if _worst(made.values()) > _worst(given.values()):
                self._backward.append((node, NaNSource(call, inputs, line, made,
                                                       type(node).__name__, given)))

        return check

    def _reaches_parameter(self, start: Any) -> bool:
        nodes, seen = [start], set()
        while nodes:
            node = nodes.pop()
            if hasattr(node, 'variable'):  # AccumulateGrad
                return True
            if node not in seen:
                seen.add(node)
                nodes += self._bad_edges.get(node, ())
        return False


def _bad(tensors: dict[str, torch.Tensor], ranges: dict[str, Range]) -> list[_Bad]:
    return [_Bad(tensors[name], each.level) for name, each in ranges.items() if each.level]


def _gradients(ranges: Iterable[Range]) -> dict[str, Range]:
    return {f'gradient {number or ""}'.strip(): each for number, each in enumerate(ranges)}


class Breakpoint(CallTracer):
    """In a second run of the same step, enters pdb just before the line of `origin`."""

    follows_lines = True

    def __init__(self, model: torch.nn.Module, origin: NaNSource) -> None:
        super().__init__(model)
        self._call = origin.call.key
        self._lines_left = origin.line.ordinal if origin.line else 1

    def line(self, call: Call, frame: FrameType) -> None:
        if call.key == self._call:
            self._lines_left -= 1
            if not self._lines_left:
                debugger = pdb.Pdb()
                debugger.set_trace(frame)
                debugger.trace_dispatch(frame, 'line', None)  # or it would stop a line later
