"""Finds the lines of Python that make the host wait for the device.

torch's profiler knows which operators read a tensor's values, but not from which line. So for one
step a trace function puts a mark into the profile whenever another line of the user's code begins.
"""
from __future__ import annotations

import bisect
import functools
import linecache
import math
import os
import sys
import sysconfig
from collections import Counter
from types import CodeType, FrameType
from typing import Any, Iterable, Iterator, Optional, Tuple

from torch import profiler

from ...base.known_classes import STACK_PACKAGES
from ...run.protocol import Run
from .capture import Capture, Span

_MARK = 'line: '
_MOST_MARKS = 200_000  # about 10 s of work for the profiler
_MOST_LINES = 10
_MOST_CALLERS = 4
_LONGEST_SOURCE = 200
# A read inside these packages counts for the line that called them.
_LIBRARIES = {*STACK_PACKAGES, 'torch', 'numpy'}
_STANDARD_LIBRARY = sysconfig.get_path('stdlib') + os.sep
# With CUDA the profiler sees the waits themselves. Elsewhere we count what would be one.
_CUDA_WAITS = {'cudaStreamSynchronize', 'cudaDeviceSynchronize'}
_SCALAR_READ = 'aten::_local_scalar_dense'
_AROUND_A_SCALAR_READ = {'aten::item', 'aten::is_nonzero'}
_OTHER_READS = {'aten::nonzero', 'aten::masked_select', 'aten::equal', 'aten::_unique',
                'aten::_unique2', 'aten::unique_dim', 'aten::unique_consecutive'}

Place = Tuple[Optional[int], CodeType, int]  # the number of its caller's place, and its line


@functools.lru_cache(maxsize=None)
def _is_users(filename: str, module: str) -> bool:
    return not (module.partition('.')[0] in _LIBRARIES or filename.startswith('<')
                or (filename.startswith(_STANDARD_LIBRARY) and '-packages' not in filename))


def _short(filename: str) -> str:
    installed = filename.rpartition(f'-packages{os.sep}')[2]
    here = os.getcwd() + os.sep
    return installed[len(here):] if installed.startswith(here) else installed


def _reads(spans: list[Span]) -> Iterator[Span]:
    """A scalar that another operator reads, as in `x[i] = 1`, lies on the host with a GPU too.

    Nesting is told from the times, since torch mixes up the parents of events under 1 us long.
    """
    busy_until = reading_until = -math.inf
    for span in spans:
        start, _, end, name = span
        if name == _SCALAR_READ:
            if start >= busy_until:
                yield span
        elif name.startswith('aten::') and name not in _AROUND_A_SCALAR_READ:
            busy_until = max(busy_until, end)
            if name in _OTHER_READS and start >= reading_until:
                reading_until = end
                yield span


class WaitCounter:
    """Counts from its construction until `stop`, in the thread that trains."""

    def __init__(self, run: Run) -> None:
        self._numbers: dict[Place, int] = {}
        self._stack: list[int | None] = [None]  # the place of each of the user's open functions
        self._marks = 0
        self._capture = Capture(run, stacks=False, details=False)
        self._capture.start()
        self._earlier_trace = sys.gettrace()  # a debugger's, or coverage's
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._marks >= _MOST_MARKS or not _is_users(frame.f_code.co_filename,
                                                       str(frame.f_globals.get('__name__'))):
            return None
        self._stack.append(self._stack[-1])
        return self._on_line(frame, 'line', None)  # a generator goes on in the middle of a line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._marks >= _MOST_MARKS or len(self._stack) < 2:
            return None
        if event == 'return':
            self._stack.pop()
        else:
            place = self._stack[-2], frame.f_code, frame.f_lineno or 0
            self._stack[-1] = self._numbers.setdefault(place, len(self._numbers))
        self._marks += 1
        with profiler.record_function(
                f'{_MARK}{self._stack[-1] if self._marks < _MOST_MARKS else None}'):
            return self._on_line

    def stop(self) -> None:
        sys.settrace(self._earlier_trace)
        self._stack = []
        self._capture.stop()

    def result(self) -> dict[str, Any]:
        """The `waits` of `profile.json`. Call it after `stop`."""
        spans = self._capture.spans()
        waits = [span for span in spans if span.name in _CUDA_WAITS]
        counts = _by_place(spans, waits or _reads(spans))
        places = list(self._numbers)
        lines: Counter[tuple[CodeType, int]] = Counter()
        callers: dict[tuple[CodeType, int], list[str]] = {}
        for number, count in counts.most_common():
            lines[places[number][1:]] += count
            callers.setdefault(places[number][1:], _callers(places, number))
        return {'total': sum(counts.values()), 'measured': bool(waits),
                'whole': self._marks < _MOST_MARKS,
                'lines': [{'file': _short(code.co_filename), 'line': line, 'count': count,
                           'function': code.co_name, 'callers': callers[code, line],
                           'source': linecache.getline(code.co_filename,
                                                       line).strip()[:_LONGEST_SOURCE]}
                          for (code, line), count in lines.most_common(_MOST_LINES)]}


def _by_place(spans: list[Span], waits: Iterable[Span]) -> Counter[int]:
    marks = [span for span in spans if span.name.startswith(_MARK)]
    starts = [mark.start for mark in marks]
    before = (bisect.bisect(starts, wait.start) for wait in waits)
    names = (marks[count - 1].name[len(_MARK):] for count in before if count)
    return Counter(int(name) for name in names if name.isdigit())


def _callers(places: list[Place], number: int) -> list[str]:
    """The nearest first."""
    names, caller = [], places[number][0]
    while caller is not None:
        caller, code, _ = places[caller]
        names.append(code.co_name)
    return [name for name in names if not name.startswith('<')][:_MOST_CALLERS]
