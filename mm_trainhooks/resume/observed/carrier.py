"""Decides which observed changes go into a checkpoint, and which come back out of one."""
from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Any, Callable, Container, Dict, Iterable

from ...base import units
from ...base.bytecode import own_code
from ...base.contents import bytes_in
from ...base.text import name_some
from ...run.events import Listener, Step
from ...run.protocol import Run
from .edits import Edits, Judge
from .holders import CALLBACKS, GONE, METHODS, PARAMETERS
from .launch_values import is_handle, texts_in
from .merging import Merge, change_of
from .observer import SET_UP, SWITCH, Call, Observer, Trace
from .survey import SMALL_BYTES, Array, Slot, kinds_in, marks_in
from .values import Decoder, Encoder, Found, MisfitError, UnsaveableError

INDEX = 'observed'  # the name of a part; each holder's is `observed:PATH`
Entries = Dict[Slot, Dict[str, Any]]  # each has a change, and the history of its attribute

_SPARE_BYTES = 256 * 2**20
_COPIES_OF_WEIGHTS = 2
_REMEDY = 'give the owner of such state a state_dict to keep it, or name it in `forget`'


class Carrier(Listener):
    def __init__(self, run: Run, observer: Observer, carry: bool, forget: Iterable[str]) -> None:
        self._run, self._observer, self._carry = run, observer, carry
        self._forget = {name.lower() for name in forget}
        self._judge = Judge(run, observer)
        self._evaluating: list[str] | None = None
        self.restored: set[Slot] = set()
        self.size = 0  # of what was last collected, as are the next three
        self.carried: list[str] = []
        self.of_the_launch: list[str] = []
        self.gaps: list[str] = []

    def on_step_begin(self, run: Run, step: Step) -> None:
        run.unlisten(self)
        for path in self._evaluating or ():  # only now, after the loop's own `model.train()`
            if path in self._observer.state.holders:
                self._observer.holder(path).instance.training = False

    def forgets(self, slot: Slot) -> bool:
        observer = self._observer
        if not self._carry and slot[0] in observer.state.holders:
            return True
        return bool(self._forget) and any(
            self._forget & each.spellings(slot[1]) for each in observer.holder(slot[0]).lineage
            if each.path == slot[0] or each.path.startswith('hook.'))

    def _labels(self, slots: Iterable[Slot]) -> list[str]:
        return list(dict.fromkeys(self._observer.holder(path).label(name) for path, name in slots))

    def collect(self) -> dict[str, Any]:
        """This rank's parts. Tensors are live."""
        observer, run = self._observer, self._run
        observer.look()
        encoders = {survey: Encoder(survey) for survey in observer.surveys}
        entries: Entries = {}
        sizes: dict[Slot, int] = {}
        reasons, launch = [], []
        for slot, trace in observer.traces.items():
            if self.forgets(slot):
                continue
            encoder = encoders[observer.survey_of(slot[0])]  # type: ignore[index]
            encoder.found = Found()
            try:
                change = None if trace.of_launch else self._change(slot, trace, encoder)
            except Exception as error:  # looking at an object must never break a job
                if not is_handle(getattr(error, 'value', None)):
                    reasons += [self._why_unsaved(slot, error)] * bool(trace.changes)
                    continue
                change = None
            if change is None:
                launch += [slot] * bool(trace.changes)
            else:
                sizes[slot] = encoder.found.size
                entries[slot] = {'change': change, 'changes': trace.changes, 'made': trace.made,
                                 'first_step': trace.first_step, 'busy': trace.busy,
                                 'is_number': trace.is_number}
        reasons += self._keep_to_limit(entries, sizes)
        unseen = self._labels(slot for slot in observer.unseen_by_workers() if slot in entries)
        reasons += [f'a hook changed {name_some(unseen, 3)}, which the running workers do not see '
                    'until a resume starts new ones'] * bool(unseen)
        self.gaps = self._hold_back(entries, observer.traces, observer.calls, reasons)
        self.size = sum(sizes[slot] for slot in entries)
        self.carried = self._labels(slot for slot in entries if sizes[slot] and (
            entries[slot]['changes'] or type(observer.traces[slot].start) not in (int, float)))
        self.of_the_launch = self._labels(launch)
        parts: dict[str, Any] = defaultdict(dict)
        for (path, name), entry in entries.items():
            parts[f'{INDEX}:{path}'][name] = entry
        calls = [call.within(entries) for call in observer.calls if entries.keys() & call.slots]
        in_epoch = self._carry and run.by_epoch and run.position.inner_iter and run.model.training
        return {**parts, INDEX: {
            'paths': [name[len(INDEX) + 1:] for name in parts], 'gaps': self.gaps,
            'calls': list(map(asdict, calls)), 'settings': self._judge.settings(entries, calls),
            'evaluating': [path for path, holder in observer.state.holders.items()
                           if in_epoch and holder.in_model and not holder.instance.training]}}

    def _change(self, slot: Slot, trace: Trace, encoder: Encoder) -> Any:
        """None for a value that belongs to this launch."""
        observer = self._observer
        survey, value = encoder.survey, observer.holder(slot[0]).fields().get(slot[1], GONE)
        if not trace.made:
            change = change_of(value, trace.start, encoder)
        elif trace.changes or self._judge.is_like_weights(trace.start) or (
                'nest' not in kinds_in(trace.start) and sum(
                    mark.size for mark in marks_in(trace.start) if type(mark) is Array
                ) < SMALL_BYTES):
            change = 'value', survey.digest(trace.start), encoder.encode(value)
        else:
            return 'large', survey.digest(trace.start)  # it is only compared
        kept = {text for place, text in trace.texts & texts_in(value)
                if place and not place.endswith(']')} if trace.texts else ()
        return None if observer.launch.holds_one(encoder.found, observer.code_of(slot[0]),
                                                 trace.changes <= 1, kept) else change

    def _why_unsaved(self, slot: Slot, error: Exception) -> str:
        observer, holder = self._observer, self._observer.holder(slot[0])
        what = error if isinstance(error, UnsaveableError) else 'an object that cannot be read'
        why = (f'the {slot[1]} of {holder.kind.__name__} changed inside an epoch'
               if slot[1] in (PARAMETERS, CALLBACKS, METHODS) else
               f'{holder.label(slot[1])} holds {what}, which cannot be saved')
        hooks = [call.hook for call in observer.calls if call.hook and slot in call.born]
        names = name_some(dict.fromkeys(path.split('.')[1] for path in hooks or observer.in_steps))
        return why + f' (hooks that may have done that: {names})' * bool(
            names and not slot[0].startswith('hook.'))

    def _keep_to_limit(self, entries: Entries, sizes: dict[Slot, int]) -> list[str]:
        total, reasons = sum(sizes.values()), []
        limit = _SPARE_BYTES + (total > _SPARE_BYTES and _COPIES_OF_WEIGHTS * sum(
            map(bytes_in, self._observer.state.model_tensors().values())))
        for root in sorted({self._judge.owner(path) for path, _ in sizes} if total > limit else (),
                           key=lambda root: -sum(sizes[slot] for slot in sizes
                                                 if self._judge.owner(slot[0]) == root)):
            slots = [slot for slot in sizes if self._judge.owner(slot[0]) == root]
            if total > limit:
                size = sum(sizes[slot] for slot in slots if entries.pop(slot))
                total -= size
                reasons.append(f'{name_some(self._labels(slots), 3)} take {units.size(size)}, '
                               f'beyond the limit of {units.size(limit)} for all that is carried')
        return reasons

    def _hold_back(self, entries: Entries, traces: dict[Slot, Trace], calls: list[Call],
                   reasons: list[str], replayed: Container[Any] | None = None) -> list[str]:
        """Takes out what cannot come back without the rest of its call, and says what is lost."""
        dropped: list[Slot] = []
        while True:
            more = {slot for call in calls for slot in self._bound(call, entries, traces, replayed)
                    if entries.pop(slot, None)}
            if not more:
                break
            dropped += sorted(more)
        hooks = {call.hook for call in calls if call.hook and call.replay is None and call.rebuilt}
        # Where the user has forgotten a flag, its effects go with it unannounced.
        silent = {slot for call in calls if any(map(self.forgets, call.flags))
                  for slot in call.slots}
        names = self._labels(slot for slot in dropped if slot not in silent)
        gaps = [name_some(dict.fromkeys(reasons), 6)] * bool(reasons)
        if names:
            gaps.append(f'a resume starts {name_some(names, 8)} afresh, because ' + (
                'not all that was set in the same call can come back' if reasons or hooks else
                'nothing that comes back was seen to go with it'))
        return gaps + [_REMEDY] * bool(gaps and replayed is None)

    def _bound(self, call: Call, entries: Entries, traces: dict[Slot, Trace],
               replayed: Container[Any] | None) -> list[Slot]:
        """The attributes that must start afresh, so that the code of this call runs again."""
        observer, owner = self._observer, self._judge.owner
        slots = [slot for slot in call.slots if slot in traces]
        unset = {slot for slot in slots if traces[slot].start is None or traces[slot].start is GONE}
        flags = [slot for slot in call.flags if slot in traces and (
            replayed is not None or traces[slot].start is not observer.holder(slot[0]).fields().get(
                slot[1], GONE))]
        codes = {slot: own_code(observer.holder(slot[0]).kind)
                 for slot in slots if slot not in entries}
        # Code that assigns a value in each call, or tests it, needs no other to be set up again.
        lost = [slot for slot, code in codes.items() if slot[1] not in code.always_assigned and (
            slot in flags or traces[slot].changes == 1
            or (slot in unset and slot[1] not in code.tested))
            and (slot in flags or not self.forgets(slot))]
        unguarded = any(slot[1] not in codes[slot].tested and slot not in flags for slot in lost)
        if call.hook is None:
            lost = [slot for slot in lost if not traces[slot].of_launch]
            owners = {owner(path) for path, _ in lost}
            above = {each.path for path, _ in lost for each in observer.holder(path).lineage}
            return [slot for slot in call.born if slot in traces and (
                (traces[slot].changes == 1 and (slot[0] in above or owner(slot[0]) in owners))
                or (unguarded and owner(slot[0]) in owners))]
        own = {slot for slot in slots if owner(slot[0]) == call.hook}
        routine = {slot for slot in own - unset - set(flags)
                   if type(traces[slot].start) is int or traces[slot].changes > 1}
        broken = bool(call.rebuilt) and (
            call.replay is None or (replayed is not None and call.replay not in replayed))
        seen = call.trained or call.rebuilt or any(
            slot in entries for slot in {*slots} - routine - {*flags})
        if not (lost or broken or (flags and not seen)):
            return []
        return [*flags, *(slot for slot in slots if not (traces[slot].busy or slot in routine)),
                *(slot for slot in call.born if slot in own and (unguarded or broken))]

    def restore(self, part: Callable[[str], Any], edits: Edits,
                replayed: Container[Any] | None = None) -> list[str]:
        """`part(name)` gives a fresh copy of a part, or None. Returns what keeps it inexact."""
        index, observer = part(INDEX), self._observer
        if index is None:
            return []
        if self._evaluating is None and not edits.inputs:
            self._evaluating = index['evaluating']
        observer.look()
        entries, missing = self._read(part, index)
        traces = {slot: Trace(observer.start(slot), **{
            key: value for key, value in entry.items() if key != 'change'})
            for slot, entry in entries.items()}
        calls = [Call(**call) for call in index.get('calls', ())]
        stale = self._judge.stale(traces, calls, index.get('settings', {}), edits)
        reasons = [f'this launch has no {name_some(missing, 3)}'] * bool(missing)
        merges = {}
        for slot, trace in traces.items():
            heeds = self._judge.heeds_start(slot, trace, index.get('settings', {}), edits)
            why, whole = self._rehearse(slot, entries[slot]['change'], heeds, edits)
            if slot in stale and entries[slot]['change'][0] != 'moved':
                why, whole = stale[slot], True
            reasons += [f'{self._labels([slot])[0]} {why}'] * bool(why)
            merges[slot] = heeds
            if whole:
                del entries[slot]
        gaps = self._hold_back(entries, traces, calls, reasons, replayed)
        decoders = {survey: Decoder(survey) for survey in observer.surveys}
        for slot, entry in entries.items():
            holder, survey = observer.holder(slot[0]), observer.survey_of(slot[0])
            if entry['changes'] or entry['change'][1] != survey.digest(traces[slot].start):  # type: ignore[union-attr]
                merge = Merge(decoders[survey], self._run.device, merges[slot])  # type: ignore[index]
                holder.put(slot[1], merge.value(entry['change'], holder.fields().get(slot[1], GONE),
                                                traces[slot].start))
        self.restored = set(entries)
        observer.adopt({slot: traces[slot] for slot in entries},
                       [call for call in calls if self.restored.issuperset(call.flags)])
        return [*index['gaps'], *gaps]

    def _read(self, part: Callable[[str], Any], index: Any) -> tuple[Entries, list[str]]:
        entries, missing = {}, []
        for path in index['paths']:
            for name, entry in part(f'{INDEX}:{path}').items():
                if 'calls' not in index:  # format 2 has bare values
                    entry = {'change': ('value', None, entry), 'changes': 1,
                             'made': SET_UP if (path, name) in index['derived'] else None}
                if entry['made'] == SWITCH != self._observer.made.get((path, name)) and (
                        not entry['changes']):
                    continue  # it belongs to a switch that this launch has not made
                if not self._observer.survey_of(path):
                    missing += [f'{path}.{name}'] * bool(entry['changes'])
                elif self._observer.holder(path).accepts(name) and not self.forgets((path, name)):
                    entries[path, name] = entry
        return entries, missing

    def _rehearse(self, slot: Slot, change: Any, heeds: bool, edits: Edits) -> tuple[str, bool]:
        """What stands in the way of restoring it, and whether nothing of it comes back."""
        observer = self._observer
        survey, start = observer.survey_of(slot[0]), observer.start(slot)
        assert survey is not None
        live = observer.holder(slot[0]).fields().get(slot[1], GONE)
        if change[0] == 'large':
            return 'is made anew with other values' * (change[1] != survey.digest(start)), True
        merge = Merge(Decoder(survey, rehearse=True), self._run.device, heeds)
        try:
            value = merge.value(change, live, start)
            if survey is observer.state and edits.may_reshape(change, value, live):
                raise MisfitError('its shape may follow from the old batch size or config')
        except Exception as error:
            return f'is not restored, because {error}', True
        return ('starts from another value in this launch, which is used' * merge.met_an_edit,
                merge.met_an_edit and change[0] == 'value')
