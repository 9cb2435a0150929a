"""What a hook may reach for between epochs, and no checkpoint holds: the loader with its dataset
and sampler, and the settings of the optimizer and of the stack's hooks."""
from __future__ import annotations

import copy
from collections import Counter
from typing import Any, List, Mapping, NamedTuple, Tuple

import numpy as np

from ...base import attributes
from ...base.contents import bytes_in, checksum, digest
from ...base.known_classes import BOOKKEEPERS, ON_ANY_STEPPER
from ...base.patching import class_names
from ...run.events import Listener
from ...run.protocol import Run
from .holders import GONE, TRAINABLE
from .survey import Slot, Survey
from .values import Decoder, Encoder, UnsaveableError

Values = List[Tuple[str, str, Any]]  # each a holder's path, an attribute and its encoded value

_MOST_BYTES_KEPT = 2**20  # these travel in `meta`
_MOST_BYTES_COMPARED = 32 * 2**20
_MOST_ITEMS = 100_000


class Changes(NamedTuple):
    slots: list[Slot]
    values: Values  # of those that hold plain data
    too_large: str | None  # in place of `values`, their digest
    is_whole: bool  # `values` stand for the call that made them
    of_numbers: bool  # so that each call may build on the last


def survey_data(run: Run, root: Any, hooks: Mapping[str, Any]) -> Survey:
    """Not yet settled."""
    survey = Survey(attributes.is_machinery, given={'model': run.model, **run.machinery, **hooks})
    survey.add('data', root, frozenset({'_iterator'}))
    return survey


class Surroundings:
    """As they are before one call of a hook."""

    def __init__(self, run: Run, hooks: Mapping[str, Any]) -> None:
        self._survey = survey = survey_data(run, run.loader, hooks)
        for path, stepper in run.steppers.items():
            survey.add(path, stepper, ON_ANY_STEPPER)
        counts: Counter[str] = Counter()
        for hook in run.hooks:
            name = type(hook).__name__
            if attributes.is_the_stacks(type(hook)) and not isinstance(hook, Listener) and (
                    not class_names(hook) & BOOKKEEPERS):
                survey.add(f'stock.{name}.{counts[name]}', hook)
                counts[name] += 1
        survey.settle(sums=False)
        self._sums = self._checksums()

    def _checksums(self) -> dict[Slot, int]:
        """A write into an array of labels shows in nothing but its values."""
        return {(path, name): checksum(value) for path, holder in self._survey.holders.items()
                if path.startswith('data') for name, value in holder.fields().items()
                if 0 < bytes_in(value) <= _MOST_BYTES_COMPARED}

    def changes(self) -> Changes:
        survey = self._survey
        written = [slot for slot, total in self._checksums().items()
                   if total != self._sums.get(slot)]
        now = {(path, name): survey.holders[path].fields().get(name, GONE)
               for path, name in (*survey.changed(), *written)}
        # Outside the data, only settings count: tensors there are weights, or their averages.
        now = {(path, name): value for (path, name), value in now.items()
               if path.startswith('data') or (name != TRAINABLE and _is_setting(value))}
        flips = any(path.startswith('data') and type(value) is bool
                    for (path, _), value in now.items())  # a flag may guard what we cannot see
        encoder = Encoder(survey)
        encoded = {slot: _encode_plain(encoder, value) for slot, value in now.items()}
        values = [(*slot, node) for slot, node in encoded.items() if node is not GONE]
        fits = encoder.size <= _MOST_BYTES_KEPT
        return Changes(
            list(now), copy.deepcopy(values) if fits else [], None if fits else digest(values),
            fits and len(values) == len(now) and not flips,
            any(type(survey.first_mark(slot)) in (int, float) for slot in now))

    def labels(self, slots: list[Slot], under: str) -> list[str]:
        return [self._survey.holders[path].label(name) for path, name in slots
                if path.startswith(under)]

    def put(self, values: Values) -> None:
        """Raises MisfitError."""
        decoder = Decoder(self._survey)
        for path, name, node in copy.deepcopy(values):
            holder = self._survey.holders.get(path)
            if holder is not None and holder.accepts(name):
                holder.put(name, decoder.decode(node))


def _is_setting(value: Any) -> bool:
    if type(value) in (list, tuple) or isinstance(value, dict):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return type(value) in attributes.ATOMS or isinstance(value, np.generic)


def _encode_plain(encoder: Encoder, value: Any) -> Any:
    """GONE, unless it holds only numbers, text, tensors and arrays."""
    if isinstance(value, (list, tuple, dict)) and len(value) > _MOST_ITEMS:
        return GONE
    try:
        node = encoder.encode(value)
    except (UnsaveableError, RecursionError):
        return GONE
    return node if _is_plain(node, top=True) else GONE


def _is_plain(node: Any, top: bool = False) -> bool:
    """Below the top, names of known objects would shift with each switch that is left out."""
    if type(node) is not tuple:
        return True
    tag, name, *details = node
    if not top and name is not None and not name.startswith('+'):
        return False
    if tag in ('container', 'contents', 'record'):
        return all(map(_is_plain, details[1]))
    return tag in ('tensor', 'array', 'enum', 'complex', 'gone', 'generator')
