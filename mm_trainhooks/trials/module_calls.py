"""Follows the calls of a model's methods, with Python's tracing.

Forward hooks would miss keyword arguments on older torch, and all that OpenMMLab calls by name,
such as a head's `loss` or `forward_train`.
"""
from __future__ import annotations

import inspect
import os
import sys
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep


def describe_module(name: str, module: torch.nn.Module) -> str:
    return f'{name or "the model"} ({type(module).__name__})'


@dataclass(eq=False)
class Call:
    name: str  # as in named_modules
    module: torch.nn.Module
    method: str
    occurrence: int  # of this method of this module, from 1
    caller: Call | None

    @property
    def key(self) -> str:
        """The same in another run of the step, even if a filled cache spares some calls."""
        return f'{self.name}.{self.method} {self.occurrence}'

    def __str__(self) -> str:
        method = '' if self.method == 'forward' else f', method {self.method}'
        return describe_module(self.name, self.module) + method


class CallTracer:
    """Subclasses fill in `enter`, `line` and `leave`. Only the thread that calls `start`."""

    follows_lines = False

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = {id(module): (name, module) for name, module in model.named_modules()}
        self._open: list[Call] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._earlier_tracer: Any = None

    def enter(self, call: Call, arguments: dict[str, Any]) -> None: ...

    def line(self, call: Call, frame: FrameType) -> None:
        """The frame's current line is about to run."""

    def leave(self, call: Call, result: Any) -> None:
        """`result` is None if the call raised."""

    def start(self) -> None:
        self._earlier_tracer = sys.gettrace()
        sys.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(self._earlier_tracer)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if (code.co_varnames[:1] != ('self',) or code.co_flags & inspect.CO_GENERATOR
                or (code.co_filename.startswith(_TORCH) and code.co_name != 'forward')
                or (code.co_name.startswith('__') and code.co_name != '__call__')):
            return None
        known = self._modules.get(id(frame.f_locals.get('self')))
        if known is None:
            return None
        name, module = known
        self._counts[name, code.co_name] += 1
        call = Call(name, module, code.co_name, self._counts[name, code.co_name],
                    self._open[-1] if self._open else None)
        self._open.append(call)
        frame.f_trace_lines = self.follows_lines
        self.enter(call, {key: value for key, value in frame.f_locals.items() if key != 'self'})
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == 'line':
            self.line(self._open[-1], frame)
        elif event == 'return':
            self.leave(self._open.pop(), argument)
        return frame.f_trace  # which a debugger may have taken over
