"""Decides which observed changes go into a checkpoint, and which come back out of one."""
from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable, Dict, Iterable, Mapping

import numpy as np
import torch

from ...base import units
from ...base.contents import bytes_in, leaves
from ...base.text import name_some
from ...run.events import Listener, Step
from ...run.protocol import Run
from .holders import CALLBACKS, GONE, METHODS, PARAMETERS, TRAINABLE, Holder
from .observer import Observer, is_flag
from .survey import Marks, Slot
from .values import Decoder, Encoder, MisfitError, UnsaveableError

INDEX = 'observed'  # the name of a part; each holder's is `observed:PATH`
Nodes = Dict[str, Dict[str, Any]]  # by path and attribute

_SPARE_BYTES = 256 * 2**20
_COPIES_OF_WEIGHTS = 2


class Carrier(Listener):
    """An object's changes are carried together or not at all: half of them could crash it."""

    def __init__(self, run: Run, observer: Observer, forget: Iterable[str]) -> None:
        self._run = run
        self._observer = observer
        self._forget = {name.lower() for name in forget}
        self._set_up_flags: set[Slot] | None = None
        self._before_first_step: Marks = {}
        self._evaluating: list[str] | None = None
        self.size = 0  # of what was last collected, as are the next two
        self.carried: list[str] = []
        self.gaps: list[str] = []

    # The first step of a run, in which hooks that are lazy set themselves up.

    def on_step_begin(self, run: Run, step: Step) -> None:
        if self._set_up_flags is None:
            self._before_first_step = self._observer.survey.marks()
        holders = self._observer.survey.holders
        for path in self._evaluating or ():  # only now, after the loop's own `model.train()`
            if path in holders:
                holders[path].instance.training = False

    def on_step_end(self, run: Run, step: Step) -> None:
        run.unlisten(self)
        if self._set_up_flags is not None:
            return
        survey, before = self._observer.survey, self._before_first_step
        now, self._before_first_step = survey.marks(), {}
        changed = survey.changed(before, now)
        slots = [(path, name) for path, name in changed
                 if path.startswith('hook.') and type(now[path].get(name)) is not int]
        flags = {(path, name) for path, name in slots
                 if is_flag(before[path].get(name, GONE), now[path].get(name, GONE))}
        # A flag that came with no state of its own guards something that we cannot see.
        with_state = {path for path, name in slots if (path, name) not in flags}
        froze = any(name == TRAINABLE for _, name in changed)
        self._set_up_flags = {slot for slot in flags if slot[0] not in with_state and not froze}

    # Saving.

    def collect(self) -> dict[str, Any]:
        """This rank's parts. Tensors are live."""
        survey = self._observer.survey
        encoder, sizes = Encoder(survey), defaultdict(int)  # type: ignore[var-annotated]
        nodes: Nodes = defaultdict(dict)
        lost: dict[str, str] = {}
        set_up: list[Holder] = []
        self.gaps = []
        for path, name in self._observer.changed():
            holder = survey.holders[path]
            if (self._forget and self._forget & holder.spellings(name)) or (
                    (path, name) in (self._set_up_flags or ())):
                continue
            size, value = encoder.size, holder.fields().get(name, GONE)
            if holder.instance is holder.kind and is_flag(value):
                continue  # on a class, it says what this process has set up
            try:
                nodes[path][name] = encoder.encode(value)
            except (UnsaveableError, RecursionError) as error:
                set_up.append(holder)
                if name in (PARAMETERS, CALLBACKS, METHODS):
                    self.gaps.append(f'the {name} of {holder.kind.__name__} changed inside an '
                                     'epoch, which a resume does not repeat')
                else:
                    lost[path] = f'{holder.label(name)} holds {error}, which cannot be saved'
            sizes[path] += encoder.size - size
        self._keep_to_limit(nodes, sizes, lost)
        self._hold_back(nodes, lost, set_up)
        unseen = self._not_forgotten(self._observer.unseen_by_workers())
        if unseen:
            self.gaps.append(f'a hook changed {name_some(unseen, 3)}, which persistent workers do '
                             'not see until a resume starts new ones')
        self.size = sum(sizes[path] for path in nodes)
        self.carried = list(dict.fromkeys(survey.holders[path].label(name)
                                          for path, fields in nodes.items() for name in fields))
        index = {'paths': list(nodes), 'gaps': self.gaps, 'evaluating': self._modes(),
                 'derived': sorted(self._observer.derived),
                 'set_up_flags': None if self._set_up_flags is None else sorted(self._set_up_flags)}
        return {INDEX: index, **{f'{INDEX}:{path}': fields for path, fields in nodes.items()}}

    def _modes(self) -> list[str]:
        """The modules that stay in evaluation mode for the rest of this epoch."""
        run = self._run
        if not (run.by_epoch and run.position.inner_iter and run.model.training):
            return []
        return [path for path, holder in self._observer.survey.holders.items()
                if holder.in_model and not holder.instance.training]

    def _keep_to_limit(self, nodes: Nodes, sizes: Mapping[str, int], lost: dict[str, str]) -> None:
        survey = self._observer.survey
        kept = sorted((path for path in nodes if path not in lost), key=sizes.__getitem__)
        total = sum(sizes[path] for path in kept)
        if total <= _SPARE_BYTES:
            return
        limit = _SPARE_BYTES + _COPIES_OF_WEIGHTS * sum(
            map(bytes_in, survey.model_tensors().values()))
        while total > limit:
            path = kept.pop()
            total -= sizes[path]
            names = name_some(map(survey.holders[path].label, nodes[path]), 3)
            lost[path] = (f'{names} take {units.size(sizes[path])}, beyond the limit of '
                          f'{units.size(limit)} for all that is carried')

    def _flags(self, nodes: Nodes, path: str) -> list[str]:
        survey = self._observer.survey
        return [name for name, node in nodes.get(path, {}).items()
                if is_flag(survey.first_mark((path, name)), node)
                and (path, name) not in self._observer.derived]

    def _not_forgotten(self, labels: list[str]) -> list[str]:
        return [name for name in labels
                if not self._forget & {name.lower(), name.lower().partition('.')[0]}]

    def _hold_back(self, nodes: Nodes, lost: dict[str, str], set_up: list[Holder]) -> None:
        """A flag says that something was done. If that is lost, so must the flag be."""
        guarded = self._not_forgotten(self._observer.data_changes())
        flagged = [(path, name) for path in nodes if not path.startswith('model')
                   for name in self._flags(nodes, path)]
        if guarded and (flagged or self._run.loader.num_workers or guarded[0].startswith('the ')):
            self.gaps.append(f'{name_some(guarded, 3)} changed inside an epoch, which a resume '
                             'does not repeat')
        if guarded or any(not holder.path.startswith('hook.') for holder in set_up):
            for path, name in flagged:
                del nodes[path][name]
        self._drop(nodes, lost, set_up, self.gaps.append)

    def _drop(self, nodes: Nodes, lost: dict[str, str], doubtful: list[Holder],
              tell: Callable[[str], None]) -> None:
        holders = self._observer.survey.holders
        dropped = set(lost)
        for holder in (*doubtful, *(holders[path] for path in lost if path in holders)):
            dropped.update(each.path for each in (holder, *holder.ancestors)
                           if self._flags(nodes, each.path))
        others = []
        for path, fields in list(nodes.items()):
            holder = holders[path]
            if dropped & {path, *(each.path for each in holder.ancestors)}:
                nodes[path] = {name: node for name, node in fields.items() if name == TRAINABLE}
                others += [holder.label(name) for name in fields if name != TRAINABLE]
        for path in [path for path, fields in nodes.items() if not fields]:
            del nodes[path]
        reasons = list(dict.fromkeys(lost.values()))
        others = [name for name in dict.fromkeys(others) if not any(name in why for why in reasons)]
        if reasons:
            tell(name_some(reasons, 4))
        if others:
            tell(f'therefore {name_some(others, 6)} start afresh too')

    # Restoring.

    def restore(self, part: Callable[[str], Any], same_config: bool = True,
                old_batch_size: int | None = None, reshaped: bool = False) -> list[str]:
        """`part(name)` gives a fresh copy of a part, or None. Returns what keeps it inexact.

        With `old_batch_size`, this rank no longer gets the batches that it did. `reshaped` says
        that the config of the model or the data has changed, and with it perhaps any shape.
        """
        index, observer = part(INDEX), self._observer
        if index is None:
            return []
        survey, gaps = observer.survey, list(index['gaps'])
        derived = set(map(tuple, index['derived']))
        if index['set_up_flags'] is not None:
            self._set_up_flags = set(map(tuple, index['set_up_flags']))
        if same_config and self._evaluating is None:
            self._evaluating = index['evaluating']
        nodes: Nodes = {}
        lost: dict[str, str] = {}
        for path in index['paths']:
            if path in survey.holders:  # or the config no longer has it
                nodes[path] = {name: node for name, node in part(f'{INDEX}:{path}').items()
                               if survey.holders[path].accepts(name)
                               and (same_config or (path, name) not in derived)
                               and not self._forget & survey.holders[path].spellings(name)}
                suspect = -1 if reshaped and path.startswith('model') else None
                lost.update(self._misfit(survey.holders[path], nodes[path],
                                         suspect if old_batch_size is None else old_batch_size))
        observer.derived |= derived  # type: ignore[arg-type]
        self._drop(nodes, lost, [], gaps.append)
        decoder = Decoder(survey)
        for path, fields in nodes.items():
            for name, node in fields.items():
                survey.holders[path].put(name, decoder.decode(node))
                observer.sticky.add((path, name))
        return gaps

    def _misfit(self, holder: Holder, fields: dict[str, Any],
                old_batch_size: int | None) -> dict[str, str]:
        rehearsal, live = Decoder(self._observer.survey, rehearse=True), holder.fields()
        for name, node in fields.items():
            try:
                value = rehearsal.decode(node)
                if old_batch_size is not None and name != TRAINABLE and _may_follow_the_batch(
                        node, value, live.get(name), old_batch_size):
                    raise MisfitError('it may belong to the batches or the config of before')
            except MisfitError as error:
                return {holder.path: f'{holder.label(name)} is not restored, because {error}'}
        return {}


def _may_follow_the_batch(node: Any, value: Any, live: Any, batch_size: int) -> bool:
    if type(node) is not tuple or node[0] in ('known', 'weight', 'generator', 'declared'):
        return False
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.ndim > 0 and value.shape != getattr(live, 'shape', None)
    if node[0] == 'container' and len(node[3]) == batch_size:
        return True
    shapes = {leaf.shape for _, leaf in leaves(live) if hasattr(leaf, 'shape')}
    return any(leaf.ndim > 0 and leaf.shape not in shapes for _, leaf in leaves(node)
               if isinstance(leaf, (torch.Tensor, np.ndarray)))
