"""Finds the operation that gives two results for one input, with its module and its source line.

This is slow, so `verify` does it in two runs of their own, once it has seen that two runs differ.
"""
from __future__ import annotations

import inspect
import itertools
import json
import linecache
import os
import re
import weakref
from pathlib import Path
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple

import torch

from ...base import torch_internals
from ...base.contents import checksum, has_values, tensors_in
from ...base.text import name_some
from ...run.events import Listener, Step
from ...run.protocol import Run
from ..module_calls import Call, CallTracer

_TORCH = os.path.dirname(torch.__file__) + os.sep
_STEPS_TRACED = 16  # a gradient may vary some steps before the update that shows it
_MOST_SHOWN = 3
# Memory that a kernel has yet to fill differs between runs, and that does no harm.
_ALLOCATES = re.compile(r'\b(new_)?empty(_like|_strided)?\(')


class _Event(NamedTuple):
    key: str  # the same in both runs
    given: list[int] | None  # checksums of the incoming gradients; None in the forward pass
    made: list[int]
    operation: str
    module: str
    places: list[tuple[str, int]]  # the line that called it, and where a custom one is written


def _checksums(tensors: Iterable[Any]) -> list[int]:
    return [checksum(each) for each in tensors if each is not None and has_values(each)]


def _name(node: Any) -> str:
    return re.sub(r'Backward\d*$', '', type(node).__name__)


def _definition(node: Any, method: str) -> list[tuple[str, int]]:
    function = getattr(torch_internals.custom_function_of(node), method, None)
    code = function and getattr(inspect.unwrap(function), '__code__', None)
    return [(code.co_filename, code.co_firstlineno)] if code else []


class _OperationTracer(CallTracer):
    """The tensors and the nodes of the graph that are new were made by the line that just ran."""

    follows_lines = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.events: list[_Event] = []
        self._lines: dict[Call, tuple[str, int]] = {}
        self._numbers: dict[str, Iterator[int]] = {}
        self._tensors: dict[int, tuple[Any, int]] = {}
        self._nodes: set[Any] = set()

    def enter(self, call: Call, arguments: dict[str, Any]) -> None:
        self._look_at(call.caller or call, tensors_in(arguments))

    def line(self, call: Call, frame: FrameType) -> None:
        self._look_at(call, frame.f_locals.items())
        if not frame.f_code.co_filename.startswith(_TORCH):
            self._lines[call] = frame.f_code.co_filename, frame.f_lineno

    def leave(self, call: Call, result: Any) -> None:
        self._look_at(call, tensors_in(result))

    def _key(self, call: Call, kind: str) -> str:
        key = f'{call.key} {kind}'
        return f'{key} {next(self._numbers.setdefault(key, itertools.count()))}'

    def _is_new(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or not has_values(value):
            return False
        known, version = self._tensors.get(id(value)), torch_internals.version_of(value)
        self._tensors[id(value)] = weakref.ref(value), version
        return known is None or known[0]() is not value or known[1] != version

    def _look_at(self, call: Call, named: Iterable[tuple[str, Any]]) -> None:
        new = [value for _, value in sorted(named, key=lambda item: item[0]) if self._is_new(value)]
        if not new:
            return
        author: Call | None = call
        while author is not None and author not in self._lines:  # torch's layers, such as Conv2d
            author = author.caller
        places = [self._lines[author]] if author else []
        nodes = self._watch_backward(call, places, new)
        if not any(_ALLOCATES.search(linecache.getline(*place)) for place in places):
            self.events.append(_Event(
                self._key(call, 'forward'), None, _checksums(new),
                name_some(dict.fromkeys(map(_name, reversed(nodes))), 4), str(call),
                [*places, *(place for node in nodes for place in _definition(node, 'forward'))]))

    def _watch_backward(self, call: Call, places: list[tuple[str, int]],
                        tensors: list[torch.Tensor]) -> list[Any]:
        found: list[Any] = []
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._nodes and not hasattr(node, 'variable'):
                self._nodes.add(node)
                found.append(node)
                node.register_hook(self._noter(node, call, places))
                nodes += [following for following, _ in node.next_functions]
        return found

    def _noter(self, node: Any, call: Call, places: list[tuple[str, int]]) -> Any:
        event = _Event(self._key(call, 'backward'), [], [], _name(node), str(call),
                       [*places, *_definition(node, 'backward')])
        used = [following is not None for following, _ in node.next_functions]

        def note(made: Any, given: Any) -> None:
            self.events.append(event._replace(given=_checksums(given),
                                              made=_checksums(itertools.compress(made, used))))

        return note


def _path(folder: Path, rank: int) -> Path:
    return folder / f'operations_{rank}.jsonl'


class OperationTrace(Listener):
    """Appends a line for each of the steps up to `last_step`, which counts from 0."""

    def __init__(self, folder: Path, last_step: int) -> None:
        self._folder, self._last_step = folder, last_step
        self._tracer: _OperationTracer | None = None

    def on_phase(self, run: Run, phase: str) -> None:
        if phase == 'step' and self._tracer is None and (
                0 <= self._last_step - run.position.iter < _STEPS_TRACED):
            self._tracer = _OperationTracer(run.model)
            self._tracer.start()

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self.on_close(run)  # on MMCV 1.x, the backward pass is still to come, and needs no tracing

    def on_step_end(self, run: Run, step: Step) -> None:
        if self._tracer is not None:
            with open(_path(self._folder, run.ranks.rank), 'a') as trace:
                trace.write(json.dumps(self._tracer.events) + '\n')
            self._tracer = None

    def on_close(self, run: Run) -> None:
        if self._tracer is not None:
            self._tracer.stop()


def _steps(folder: Path, rank: int) -> Iterator[list[_Event]]:
    path = _path(folder, rank)
    for line in path.read_text().splitlines() if path.exists() else ():
        yield [_Event(*event) for event in json.loads(line)]


def _culprits(ours: list[_Event], theirs: list[_Event], forward: bool) -> list[tuple[str, _Event]]:
    """Each comes with a sentence about it. All after the first may only have got other inputs."""
    others = {event.key: event for event in theirs}
    pairs = [(event, others[event.key]) for event in ours
             if event.key in others and (event.given is None) == forward and (
                 event.given, event.made) != (others[event.key].given, others[event.key].made)]
    if not pairs:
        return []
    first, other = pairs[0]
    if forward:
        return [(f'The forward pass of {first.operation or "this line"} gave two results for the '
                 f'same input, in {first.module}.', first)]
    if first.given != other.given:
        return [('A tensor hook, or the sum of several gradients, gave two gradients for the '
                 f'result of {first.operation}, in {first.module}.', first)]
    return [(f'The backward pass of {event.operation} gave two gradients for the same input, in '
             f'{event.module}.', event) for event, other in pairs if event.given == other.given]


def varying_operations(one: Path, other: Path, ranks: int, forward: bool) -> list[str]:
    """Returns lines of text. There are none if these two traced runs happened to agree."""
    for steps in zip(*(zip(_steps(one, rank), _steps(other, rank)) for rank in range(ranks))):
        culprits = {sentence: event for ours, theirs in steps
                    for sentence, event in _culprits(ours, theirs, forward)}
        if culprits:
            return [line for sentence, event in list(culprits.items())[:_MOST_SHOWN]
                    for line in (sentence, *_source(event))]
    return []


def _source(event: _Event) -> Iterator[str]:
    for number, (file, line) in enumerate(event.places[:2]):
        yield from ([f'  Its code is at {file}:{line}'] if number else
                    [f'  {file}:{line}', f'    {linecache.getline(file, line).strip()}'])
