"""Tells what belongs to one launch: its times, paths, process ids, handles and secrets."""
from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import time
from pathlib import PurePath
from typing import Any, Container

import numpy as np

from ...base import attributes, known_classes
from ...base.bytecode import Code, own_code
from ...base.contents import leaves
from ...run.protocol import Run
from .values import Found

_BEGAN = time.time(), time.monotonic()
_DAY = 86400
_FURTHEST_DEADLINE = 31 * _DAY
_CLOCKS = {'monotonic', 'perf_counter', 'default_timer', 'monotonic_ns', 'perf_counter_ns'}
_SHORTEST_SECRET = 8
_MOST_LEAVES = 500


def is_handle(value: Any) -> bool:
    """A file, a lock, a thread, a connection or the like."""
    kind = type(value)
    closes = hasattr(kind, 'close') and not hasattr(kind, '__next__')  # or it is a generator
    return closes or hasattr(kind, 'fileno') or any(
        attributes.package_of(base) in known_classes.SYSTEM_PACKAGES for base in kind.__mro__)


def texts_in(value: Any) -> dict[str, Any]:
    """Gives the texts by their places in `value`."""
    with contextlib.suppress(Exception):  # looking at an object must never break a job
        return {place: leaf for place, leaf in itertools.islice(leaves(value), _MOST_LEAVES)
                if type(leaf) in (str, bytes)}
    return {}


def are_predictions(value: Any) -> bool:
    """Whether a validation has filled it with more than a score, or a dict of scores or weights."""
    if issubclass(type(value), dict):
        return any(issubclass(type(each), (list, tuple, dict, np.ndarray)) and not (
            type(each) in (list, tuple) and attributes.ATOMS.issuperset(map(type, each)))
            for each in dict.values(value))
    return issubclass(type(value), (list, tuple)) and len(value) > 1


def is_time(value: Any, code: Code) -> bool:
    """Whether it reads as a moment of this launch, or as a deadline."""
    if isinstance(value, datetime.date):
        return abs((datetime.date.today() - datetime.date(*value.timetuple()[:3])).total_seconds()
                   ) <= time.time() - _BEGAN[0] + _FURTHEST_DEADLINE
    clocks = [(_BEGAN[0] - _DAY, time.time()), *[(_BEGAN[1], time.monotonic())] * bool(
        _CLOCKS & code.names and (type(value) is float or 'monotonic_ns' in code.names
                                  or 'perf_counter_ns' in code.names))]
    return type(value) in (int, float) and any(
        began <= value / unit <= now + _FURTHEST_DEADLINE
        for began, now in clocks for unit in (1, 10**3, 10**9))


def _is_process_id(value: Any, code: Code) -> bool:
    if type(value) is not int or value <= 0:
        return False
    if code.names & {'getpid', 'pid', 'fork'}:
        return os.path.exists(f'/proc/{value}')
    return value == os.getpid() > 1000  # in a container it can be as low as any count


class LaunchValues:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._folders = [str(folder) for folder in (run.work_dir, *run.state.stock_folders)]
        # Text that is known to be no secret.
        self.harmless: set[Any] = {*dict(run.model.named_modules()),
                                   *dict(run.model.named_parameters())}

    def is_literal(self, text: Any, code: Code) -> bool:
        return text in code.literals or repr(text) in self._run.config_text or any(
            text in own_code(type(hook)).literals for hook in self._run.hooks)

    def holds_one(self, found: Found, code: Code, name: str, set_once: bool,
                  kept: Container[Any] = ()) -> bool:
        """`kept` is the text that counts as set once, in a value that went on changing."""
        values = found.values
        if name not in code.counted and any(
                is_time(each, code) or (set_once and _is_process_id(each, code))
                for each in values):
            return True
        texts = {each: is_key for is_key, items in ((True, found.keys), (False, values))
                 for each in items if isinstance(each, (str, bytes, PurePath))}
        joined = '\n'.join(map(os.fsdecode, texts))
        secrets = [value for value in (os.environ.values() if texts else ())
                   if len(value) >= _SHORTEST_SECRET and value in joined
                   and not os.path.exists(value.split(os.pathsep)[0])]
        for given, is_key in texts.items():
            text = os.fsdecode(given)
            # Beside tensors, or as keys, paths and names tell samples apart.
            of_a_sample = is_key or bool(found.shapes)
            if any(folder in text for folder in self._folders) or (not of_a_sample and (
                    isinstance(given, PurePath) or os.path.isabs(text)
                    or (len(texts) < _MOST_LEAVES and os.sep in text and os.path.exists(text)))):
                return True
            suspect = any(secret in text for secret in secrets) or (
                not is_key and (set_once or (given in kept and not of_a_sample))
                and text not in self.harmless)
            if suspect and not self.is_literal(text, code):
                return True
        return False
