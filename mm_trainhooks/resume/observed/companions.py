"""What belongs together comes back together or not at all: half of it could crash its code."""
from __future__ import annotations

from typing import Callable, Collection, Container, Dict, Mapping, Optional

from ...base.bytecode import Code, own_code
from .holders import GONE
from .observer import Call, Observer, Trace
from .snapshot import Keyed, Slot

Dropped = Dict[Slot, Optional[Slot]]  # each with the attribute that it goes with, if there is one


class Companions:
    """`replayed` has the keys of the switches that a resume has made. At a save it is None."""

    def __init__(self, observer: Observer, traces: Mapping[Slot, Trace],
                 forgets: Callable[[Slot], bool], replayed: Container[object] | None) -> None:
        self._observer, self._traces = observer, traces
        self._forgets, self._replayed = forgets, replayed

    def of_the_missing(self, calls: list[Call], kept: Collection[Slot]) -> Dropped:
        """Returns those of `kept` that must start afresh too, so that their code runs again."""
        left = set(kept)
        dropped: Dropped = {}
        for slot, trace in self._traces.items():
            if trace.changes and not (slot in left or trace.of_launch or self._forgets(slot)):
                dropped.update(self._with_its_hook(slot))
        calls = [call.within(self._traces) for call in calls]
        while True:
            for call in calls:
                more = (self._in_a_hook if call.hook else self._elsewhere)(call, left)
                dropped = {**more, **dropped}
            if left.isdisjoint(dropped):
                return {slot: dropped[slot] for slot in kept if slot in dropped}
            left -= dropped.keys()

    def _code(self, slot: Slot) -> Code:
        return own_code(self._observer.holder(slot[0]).kind)

    def _was_unset(self, slot: Slot) -> bool:
        return self._traces[slot].start is None or self._traces[slot].start is GONE

    def _is_blind(self, slot: Slot) -> bool:
        """Its code never asks whether it is set, so any other attribute may be what says so."""
        return slot[1] not in self._code(slot).tested and not self._is_assigned_again(slot)

    def _is_assigned_again(self, slot: Slot) -> bool:
        code, trace = self._code(slot), self._traces[slot]
        renewed = self._observer.renewed.get(self._observer.owner(slot[0]), ())
        return slot[1] in code.always_assigned or (slot in renewed and trace.changes > 1) or (
            slot[1] in code.assigned_first and trace.each_step)

    def _with_its_hook(self, lost: Slot) -> Dropped:
        """A hook that may count on what is lost gets back no count or list, nor their effects."""
        traces, owner = self._traces, self._observer.owner(lost[0])
        hooks = {owner} if owner.startswith('hook.') else set(traces[lost].authors)
        if owner in hooks and not self._is_blind(lost):
            return {}
        own = [slot for slot, trace in traces.items()
               if trace.changes and slot != lost and self._observer.owner(slot[0]) in hooks
               and (not trace.has_arrays or (type(trace.start) is Keyed and not trace.start.items))]
        return dict.fromkeys(own and [*own, *(slot for slot, trace in traces.items()
                                              if hooks.intersection(trace.authors))], lost)

    def _needed(self, call: Call, kept: set[Slot]) -> list[Slot]:
        """What does not come back, and what the code does not simply assign again."""
        return [slot for slot in call.slots if slot not in kept and (slot in call.flags or (
            not self._forgets(slot) and not self._is_assigned_again(slot) and (
                self._traces[slot].changes == 1
                or (self._was_unset(slot) and self._is_blind(slot)))))]

    def _elsewhere(self, call: Call, kept: set[Slot]) -> Dropped:
        """Outside a hook, as in a forward pass, only its own layer and those above can guard it."""
        observer = self._observer
        return {slot: lost for lost in self._needed(call, kept) if not self._traces[lost].of_launch
                for slot in call.born
                if (self._is_blind(lost) and observer.owner(slot[0]) == observer.owner(lost[0]))
                or (self._traces[slot].changes == 1 and observer.owner(slot[0]) in (
                    each.path for each in observer.holder(lost[0]).lineage))}

    def _in_a_hook(self, call: Call, kept: set[Slot]) -> Dropped:
        traces, needed = self._traces, self._needed(call, kept)
        own = {slot for slot in call.slots if self._observer.owner(slot[0]) == call.hook}
        # A hook's counts and sums change in any call, so they are no effect of this one.
        effects = [slot for slot in call.slots if slot not in call.flags and not (
            slot in own and not self._was_unset(slot)
            and (type(traces[slot].start) is int or traces[slot].changes > 1))]
        not_rebuilt = bool(call.rebuilt) and (call.replay is None or (
            self._replayed is not None and call.replay not in self._replayed))
        has_effect = call.trained or call.rebuilt or not kept.isdisjoint(effects)
        if not (needed or not_rebuilt) and (has_effect or not any(map(self._is_up, call.flags))):
            return {}
        return dict.fromkeys([*call.flags, *(slot for slot in effects if not traces[slot].busy),
                              *(slot for slot in call.born if not_rebuilt and slot in own)],
                             next(iter(needed), None))

    def _is_up(self, flag: Slot) -> bool:
        """A file has only the flags that were fit to come back when it was saved."""
        return self._replayed is None and self._traces[flag].start is not self._observer.value(flag)
