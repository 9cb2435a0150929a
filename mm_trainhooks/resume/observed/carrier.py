"""Decides which observed changes go into a checkpoint, and which come back out of one."""
from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Any, Callable, Container, Dict, Iterable

from ...base import units
from ...base.contents import bytes_in
from ...base.text import name_some
from ...run.events import Listener, Step
from ...run.protocol import Run
from .companions import Companions
from .edits import Edits, Judge
from .holders import CALLBACKS, METHODS, PARAMETERS
from .launch_values import is_handle, texts_in
from .merging import Merge, change_of
from .observer import SET_UP, SWITCH, Call, Observer, Trace
from .snapshot import SMALL_BYTES, Array, Slot, kinds_in, marks_in
from .values import Decoder, Encoder, Found, MisfitError, UnsaveableError

INDEX = 'observed'  # the name of a part; each holder's is `observed:PATH`
Changes = Dict[Slot, Any]  # as `merging.py` has them

# The part of a trace that a file has.
_HISTORY = ('changes', 'made', 'first_step', 'has_numbers', 'has_arrays', 'authors', 'busy')
_SPARE_BYTES = 256 * 2**20
_COPIES_OF_WEIGHTS = 2
_REMEDY = 'give the owner of such state a state_dict to keep it, or name it in `forget`'


class AttributeSaver(Listener):
    def __init__(self, run: Run, observer: Observer, carry: bool, forget: Iterable[str]) -> None:
        self._run, self._observer, self._carry = run, observer, carry
        self._forget = {name.lower() for name in forget}
        self._judge = Judge(run, observer)
        self._evaluating: list[str] | None = None
        self.restored: set[Slot] = set()
        self.incomplete: set[str] = set()  # the owners that have not got all of their state back
        self.size = 0  # of what was last collected, as are the next three
        self.carried: list[str] = []
        self.of_the_launch: list[str] = []
        self.gaps: list[str] = []

    def on_step_begin(self, run: Run, step: Step) -> None:
        run.unlisten(self)
        for path in self._evaluating or ():  # only now, after the loop's own `model.train()`
            if path in self._observer.state.holders:
                self._observer.holder(path).instance.training = False

    def _forgets(self, slot: Slot) -> bool:
        if not self._carry and slot[0] in self._observer.state.holders:
            return True
        return bool(self._forget) and any(
            self._forget & each.spellings(slot[1])
            for each in self._observer.holder(slot[0]).lineage
            if each.path == slot[0] or each.path.startswith('hook.'))

    def _labels(self, slots: Iterable[Slot]) -> list[str]:
        return list(dict.fromkeys(self._observer.holder(path).label(name) for path, name in slots))

    def _hold_back(self, changes: Changes, traces: dict[Slot, Trace], calls: list[Call],
                   reasons: list[str], replayed: Container[Any] | None) -> list[str]:
        """Takes out what cannot come back without the rest of its call, and says what is lost."""
        dropped = Companions(self._observer, traces, self._forgets, replayed).of_the_missing(
            calls, changes)
        for slot in dropped:
            del changes[slot]
        # Where the user has forgotten a flag, its effects go with it unannounced.
        silent = {slot for call in calls if any(map(self._forgets, call.within(traces).flags))
                  for slot in call.slots}
        gaps = [name_some(dict.fromkeys(reasons), 6)] if reasons else []
        for cause in dict.fromkeys(dropped.values()):
            names = self._labels(slot for slot in dropped
                                 if dropped[slot] == cause and slot not in silent)
            why = (f'together with {self._labels([cause])[0]}' if cause else
                   'because nothing that it guards was seen to come back')
            gaps += [f'a resume starts {name_some(names)} afresh, {why}'] if names else []
        return gaps

    # Saving.

    def collect(self) -> dict[str, Any]:
        """This rank's parts. Tensors are live."""
        observer, run = self._observer, self._run
        for snapshot in observer.snapshots:
            snapshot.sums.clear()
        observer.look(whole=self._carry)
        changes, sizes, reasons = self._encode()
        reasons += self._keep_to_limit(changes, sizes)
        unseen = self._labels(slot for slot in observer.unseen_by_workers() if slot in changes)
        if unseen:
            reasons.append(f'a hook changed {name_some(unseen, 3)}, which the running workers do '
                           'not see until a resume starts new ones')
        self.gaps = self._hold_back(changes, observer.traces, observer.calls, reasons, None)
        self.gaps += [_REMEDY] if self.gaps else []
        self.size = sum(sizes[slot] for slot in changes)
        parts: dict[str, Any] = defaultdict(dict)
        shown = []
        for slot, change in changes.items():
            trace = observer.traces[slot]
            parts[f'{INDEX}:{slot[0]}'][slot[1]] = {
                'change': change, **{key: getattr(trace, key) for key in _HISTORY}}
            if sizes[slot] and (trace.changes or (trace.made == SET_UP
                                                  and Array in kinds_in(trace.start))):
                shown.append(slot)
        self.carried = self._labels(shown)
        calls = [call.within(changes) for call in observer.calls if changes.keys() & call.slots]
        in_epoch = self._carry and run.by_epoch and run.position.inner_iter and run.model.training
        return {**parts, INDEX: {
            'paths': [name[len(INDEX) + 1:] for name in parts], 'gaps': self.gaps,
            'calls': list(map(asdict, calls)),
            'settings': self._judge.settings(
                {slot: observer.traces[slot] for slot in changes}, calls),
            'incomplete': sorted({observer.owner(slot[0]) for slot, trace in observer.traces.items()
                                  if trace.changes and slot not in changes}),
            'evaluating': [path for path, holder in observer.state.holders.items()
                           if in_epoch and holder.in_model and not holder.instance.training]}}

    def _encode(self) -> tuple[Changes, dict[Slot, int], list[str]]:
        """Also gives the size of each change, and the reasons why others cannot be saved."""
        observer = self._observer
        encoders = {snapshot: Encoder(snapshot) for snapshot in observer.snapshots}
        changes, sizes, reasons, of_the_launch = {}, {}, [], []
        for slot, trace in observer.traces.items():
            if self._forgets(slot):
                continue
            encoder = encoders[observer.snapshot(slot[0])]
            encoder.found = Found()
            try:
                change = None if trace.of_launch else self._change(slot, trace, encoder)
            except Exception as error:  # looking at an object must never break a job
                change = None
                if trace.changes and not is_handle(getattr(error, 'value', None)):
                    reasons.append(self._why_unsaved(slot, error))
                    continue
            if change is not None:
                changes[slot], sizes[slot] = change, encoder.found.size
            elif trace.changes:
                of_the_launch.append(slot)
        self.of_the_launch = self._labels(of_the_launch)
        return changes, sizes, reasons

    def _change(self, slot: Slot, trace: Trace, encoder: Encoder) -> Any:
        """None for a value that belongs to this launch."""
        observer, value = self._observer, self._observer.value(slot)
        if not trace.made:
            change = change_of(value, trace.start, encoder)
        elif trace.changes or self._judge.is_like_weights(trace.start) or _is_small(trace.start):
            change = 'value', encoder.snapshot.digest(trace.start), encoder.encode(value)
        else:
            return 'large', encoder.snapshot.digest(trace.start)  # it is only compared
        # A hook may read a new key from time to time, where a model gets the names of new samples.
        kept = trace.note_texts(value) if observer.owner(slot[0]).startswith('model') else {
            text for place, text in texts_in(value).items() if not place.endswith(']')}
        of_the_launch = observer.launch.holds_one(encoder.found, observer.code_of(slot[0]), slot[1],
                                                  trace.changes <= 1, kept)
        return None if of_the_launch else change

    def _why_unsaved(self, slot: Slot, error: Exception) -> str:
        observer, holder = self._observer, self._observer.holder(slot[0])
        what = error if isinstance(error, UnsaveableError) else 'an object that cannot be read'
        why = (f'the {slot[1]} of {holder.kind.__name__} changed inside an epoch'
               if slot[1] in (PARAMETERS, CALLBACKS, METHODS) else
               f'{holder.label(slot[1])} holds {what}, which cannot be saved')
        hooks = observer.traces[slot].authors or observer.in_steps
        if hooks and not slot[0].startswith('hook.') and (
                slot[1] not in observer.code_of(slot[0]).reassigned):
            names = name_some(dict.fromkeys(path.split('.')[1] for path in hooks))
            why += f' (hooks that may have done that: {names})'
        return why

    def _keep_to_limit(self, changes: Changes, sizes: dict[Slot, int]) -> list[str]:
        total, reasons = sum(sizes.values()), []
        if total <= _SPARE_BYTES:
            return []
        limit = _SPARE_BYTES + _COPIES_OF_WEIGHTS * sum(
            map(bytes_in, self._observer.state.model_tensors().values()))
        owned = defaultdict(list)
        for slot in sizes:
            owned[self._observer.owner(slot[0])].append(slot)
        groups = sorted((sum(sizes[slot] for slot in slots), slots) for slots in owned.values())
        while total > limit:
            size, slots = groups.pop()
            total -= size
            for slot in slots:
                del changes[slot]
            reasons.append(f'{name_some(self._labels(slots), 3)} take {units.size(size)}, beyond '
                           f'the limit of {units.size(limit)} for all that is carried')
        return reasons

    # Restoring.

    def restore(self, part: Callable[[str], Any], edits: Edits,
                replayed: Container[Any] | None = None) -> list[str]:
        """`part(name)` gives a fresh copy of a part, or None. Returns what keeps it inexact."""
        index, observer = part(INDEX), self._observer
        if index is None:
            return []
        if self._evaluating is None and not edits.inputs:
            self._evaluating = index['evaluating']
        observer.look()
        changes, traces, reasons = self._read(part, index)
        calls = [Call(**call).within(traces, observer.canonical) for call in index.get('calls', ())]
        settings = index.get('settings', {})
        stale = self._judge.stale(traces, calls, settings, edits)
        flagged = {slot for call in calls if call.flags for slot in call.slots}
        heeds = {slot: self._judge.heeds_start(slot, traces[slot], settings, edits)
                 for slot in changes}
        for slot, change in list(changes.items()):
            why, partly = self._rehearse(slot, change, heeds[slot], edits)
            if slot in stale and change[0] != 'moved':
                why, partly = stale[slot], False
            if why:
                reasons.append(f'{self._labels([slot])[0]} {why}')
            if change[0] == 'large' or (why and (slot in flagged or not partly)):
                del changes[slot]
        gaps = self._hold_back(changes, traces, calls, reasons, replayed)
        decoders = {snapshot: Decoder(snapshot) for snapshot in observer.snapshots}
        for slot, change in changes.items():
            snapshot, trace = observer.snapshot(slot[0]), traces[slot]
            if not trace.changes and change[1] == snapshot.digest(trace.start):
                continue  # this launch has made the same value
            try:
                value = Merge(decoders[snapshot], self._run.device, heeds[slot]).value(
                    change, observer.value(slot), trace.start)
                observer.holder(slot[0]).put(slot[1], value)
            except Exception as error:
                gaps.append(f'{self._labels([slot])[0]} is not restored, because {error}')
            if 'calls' in index:  # format 2 may hold a secret, which must not be saved again
                observer.launch.harmless.update(texts_in(observer.value(slot)).values())
        self.restored = set(changes)
        self.incomplete = {*index.get('incomplete', ()),
                           *(observer.owner(path) for path, _ in traces.keys() - changes.keys())}
        observer.adopt({slot: traces[slot] for slot in changes},
                       [call for call in calls if self.restored.issuperset(call.flags)])
        return [*index['gaps'], *gaps]

    def _read(self, part: Callable[[str], Any],
              index: Any) -> tuple[Changes, dict[Slot, Trace], list[str]]:
        observer = self._observer
        changes, traces, missing = {}, {}, []
        for path in index['paths']:
            for name, entry in part(f'{INDEX}:{path}').items():
                slot = observer.canonical((path, name))
                if 'calls' not in index:  # format 2 has bare values
                    entry = {'change': ('value', None, entry), 'changes': 1,
                             'made': SET_UP if (path, name) in index['derived'] else None}
                change, made = entry.pop('change'), observer.made.get(slot)
                if entry['made'] == SWITCH != made and not entry['changes']:
                    continue  # it belongs to a switch that this launch has not made
                if not observer.has(slot[0]):
                    missing += [f'{path}.{name}'] if entry['changes'] else []
                elif observer.holder(slot[0]).accepts(name):
                    traces[slot] = Trace(observer.start(slot),
                                         **{**entry, 'made': entry['made'] or made})
                    if not self._forgets(slot):
                        changes[slot] = change
        return changes, traces, [f'this launch has no {name_some(missing, 3)}'] if missing else []

    def _rehearse(self, slot: Slot, change: Any, heeds: bool, edits: Edits) -> tuple[str, bool]:
        """What stands in the way of restoring it, if anything, and whether a part comes back."""
        observer = self._observer
        snapshot = observer.snapshot(slot[0])
        start, live = observer.start(slot), observer.value(slot)
        if change[0] == 'large':
            return '' if change[1] == snapshot.digest(start) else 'is made with other values', False
        merge = Merge(Decoder(snapshot, rehearse=True), self._run.device, heeds)
        try:
            value = merge.value(change, live, start)
            if snapshot is observer.state and edits.may_reshape(change, value, live):
                raise MisfitError('its shape may follow from the old batch size or config')
        except Exception as error:
            return f'is not restored, because {error}', False
        return ('starts from another value in this launch, which is used' if merge.met_an_edit
                else '', change[0] == 'keys')


def _is_small(mark: Any) -> bool:
    size = sum(each.size for each in marks_in(mark) if type(each) is Array)
    return size < SMALL_BYTES and 'nest' not in kinds_in(mark)
