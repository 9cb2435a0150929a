"""Times the forward and the backward pass of each part of a model, and adds nothing to its graph.

A part owns the autograd nodes that appear while it runs, and is charged with the time that leads
up to the end of each. torch's backward hooks on modules would add nodes, and refuse in-place edits.
"""
from __future__ import annotations

import functools
from time import perf_counter
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import nn, profiler

from ...base import attributes
from ...base.devices import on_accelerator
from ...base.patching import Patches
from ...run.probe import StepProbe
from ...run.protocol import Run
from .. import parts
from . import model_parts, operators
from .operators import Operators

_OWNED = 'mm_trainhooks'
_DEEPEST_ARGUMENT = 7
_WATCHED_PHASES = ('forward', 'backward', 'step')


class _Part:
    """A module, an assigner, or a module's loss method, at one place in the tree of calls."""

    def __init__(self, parent: _Part | None, label: str, owner: Any, path: str) -> None:
        self.parent, self.label, self.owner, self.path = parent, label, owner, path
        self.name: str = f'{parent.name}.{label}' if parent and parent.parent else label
        self.is_method = parent is not None and parent.owner is owner
        self.children: dict[str, _Part] = {}
        self.own = {'forward': 0.0, 'backward': 0.0, 'memory': 0.0}

    def child(self, label: str, owner: Any, path: str) -> _Part:
        if label not in self.children:
            self.children[label] = _Part(self, label, owner, path)
        return self.children[label]

    def callee(self, owner: Any, path: str, method: str) -> _Part:
        if owner is not self.owner:
            label = path[len(self.path) + 1:] if path.startswith(f'{self.path}.') else path
            part = self.child(label, owner, path)
            part.owner = owner  # one of several, in a list of assigners
        elif self.parent is not None and self.is_method:
            return self.parent if method == 'forward' else self
        else:
            part = self
        return part.child(f'{method}()', owner, path) if 'loss' in method else part

    def all(self) -> Iterator[_Part]:
        yield self
        for child in self.children.values():
            yield from child.all()

    def rows(self, steps: int, depth: int = 0) -> list[parts.Row]:
        below = [child.rows(steps, depth + 1) for child in self.children.values()]
        return [{'name': self.name, 'label': self.label, 'depth': depth,
                 'kind': '' if self.is_method else type(self.owner).__name__,
                 **{key: value / steps + sum(rows[0][key] for rows in below)
                    for key, value in self.own.items()}}, *(row for rows in below for row in rows)]


def _inside(value: Any) -> Iterable[Any]:
    """Also looks into a dataclass, a data sample, or the wrapper of a sparse tensor."""
    kind: Any = type(value)
    if issubclass(kind, (list, tuple, dict)):
        return value.values() if issubclass(kind, dict) else value
    if issubclass(kind, nn.Module) or attributes.is_machinery(kind) or attributes.loads_data(kind):
        return ()
    return attributes.fields_of(value).values()


def _nodes(value: Any) -> Iterator[Any]:
    level, seen = [value], set()
    for _ in range(_DEEPEST_ARGUMENT):
        below: list[Any] = []
        for item in level:
            if isinstance(item, torch.Tensor):
                # Asking a view of an edited tensor makes its node anew, which may reorder the sums.
                yield (item._base if item._base is not None and item.requires_grad and item._version
                       else item).grad_fn
            elif type(item) not in attributes.ATOMS and id(item) not in seen:
                seen.add(id(item))
                below += _inside(item)
        level = below


class PartTimer:
    """Times one cycle of a profiler. It watches while attached, and between `enter_phase` calls."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._root = _Part(None, 'model', run.model, '')
        self._stream = torch.cuda.current_stream(run.device) if on_accelerator(run.device) else None
        self._patches = Patches()
        self._phase: str | None = None
        self._open: list[_Part] = []
        # What activation checkpointing calls again in backward, with no caller around it.
        self._callers: dict[int, _Part] = {}
        # When a stretch ended, whose it was, and in which pass. One of `backward` that is nobody's
        # belongs to the node that ends next.
        self._marks: list[tuple[Any, _Part | None, str | None]] = []
        self._leaves: dict[Any, Any] = {}  # parameters' nodes, which outlive the step, and handles
        self._label: Any = None
        self._steps = 0

    def attach(self) -> None:
        model_parts.route(self._run.model, self._patches, self._call)

    def detach(self, steps: list[Operators]) -> None:
        """`steps` are the profiler's, which has the memory; none if they are to be forgotten."""
        self.end_step()
        self._patches.undo()
        marks, self._marks = self._marks, []
        if not steps:
            return
        self._steps += len(steps)
        self._charge(marks)
        key = f'{"cpu" if self._stream is None else "device"}_memory_usage'
        for part in self._root.all():
            part.own['memory'] += sum(step.get(operators.PART_LABEL + part.name, {}).get(key, 0)
                                      for step in steps)

    def rows(self) -> list[parts.Row]:
        if not self._steps or not self._root.children:
            return []
        always = {part.name for part in self._root.all() if part.parent is self._root
                  or part.is_method or model_parts.is_helper(part.owner, part.path)}
        return parts.worth_showing(self._root.rows(self._steps), always)

    def leave_phase(self) -> None:
        if self._phase is not None:
            self._end_stretch()
            self._phase = None

    def enter_phase(self, phase: str) -> None:
        if phase in _WATCHED_PHASES:
            self._phase = phase
            if phase == 'backward':
                self._claim(self._run.shared(StepProbe).totals, self._root)
            self._begin_stretch()

    def end_step(self) -> None:
        self.leave_phase()
        while self._leaves:
            self._leaves.popitem()[1].remove()

    def _call(self, owner: Any, path: str, method: str, call: Callable[..., Any],
              args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._phase is None:
            return call(*args, **kwargs)
        caller = self._open[-1] if self._open else self._callers.get(
            id(owner), self._root) if self._phase == 'backward' else self._root
        part = caller.callee(owner, path, method)
        if part is caller:
            return call(*args, **kwargs)
        if caller.owner is not owner:
            self._callers[id(owner)] = caller
        self._end_stretch()
        self._claim((args, kwargs), caller)
        self._open.append(part)
        self._begin_stretch()
        result = None
        try:
            result = call(*args, **kwargs)
            return result
        finally:  # checkpointing ends its second pass early, with an exception
            self._end_stretch()
            self._claim((result, args, kwargs), self._open.pop())  # it may fill in an argument
            self._begin_stretch()

    def _claim(self, value: Any, part: _Part) -> None:
        """No node is kept, since a branch that leads to no loss would hold its activations."""
        hook = functools.partial(self._node_ends, part)
        waiting = list(_nodes(value))
        while waiting:
            node = waiting.pop()
            if node is None or node in self._leaves:
                continue
            if type(node).__name__ == 'AccumulateGrad':
                self._leaves[node] = node.register_hook(hook)
            elif _OWNED not in node.metadata:
                node.metadata[_OWNED] = True
                node.register_hook(hook)
                waiting += [earlier for earlier, _ in node.next_functions]

    def _node_ends(self, part: _Part, *gradients: Any) -> None:
        if self._phase in ('backward', 'step'):
            self._mark(part, 'backward')

    @property
    def _running(self) -> _Part | None:
        return self._open[-1] if self._open else self._root if self._phase == 'forward' else None

    def _begin_stretch(self) -> None:
        part = self._running
        if part is not None and self._phase not in ('backward', None):
            self._label = profiler.record_function(operators.PART_LABEL + part.name).__enter__()
        self._mark(None, None)  # the time since the last mark was our own

    def _end_stretch(self) -> None:
        part = self._running
        self._mark(part, 'backward' if self._phase == 'backward' else 'forward' if part else None)
        label, self._label = self._label, None
        if label is not None:
            label.__exit__(None, None, None)

    def _mark(self, part: _Part | None, direction: str | None) -> None:
        moment: Any = perf_counter()
        if self._stream is not None:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record(self._stream)
        self._marks.append((moment, part, direction))

    def _charge(self, marks: list[tuple[Any, _Part | None, str | None]]) -> None:
        if self._stream is not None:
            torch.cuda.synchronize(self._run.device)
        carried = 0.0
        for (start, _, _), (end, part, direction) in zip(marks, marks[1:]):
            seconds = end - start if self._stream is None else start.elapsed_time(end) / 1e3
            if direction == 'forward':
                carried = 0.0  # what followed the last node, such as DDP's wait, is no part's
            if part is not None and direction is not None:
                part.own[direction] += seconds + carried
                carried = 0.0
            elif direction == 'backward':
                carried += seconds
