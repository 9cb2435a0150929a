"""What one call has set comes back together or not at all: half of it could crash its code."""
from __future__ import annotations

from typing import Callable, Container, Iterable, Mapping

from ...base.bytecode import Code, own_code
from .holders import GONE
from .observer import Call, Observer, Trace
from .survey import Slot


class Companions:
    """`replayed` has the keys of the switches that a resume has made. At a save it is None."""

    def __init__(self, observer: Observer, traces: Mapping[Slot, Trace],
                 forgets: Callable[[Slot], bool], replayed: Container[object] | None) -> None:
        self._observer, self._traces = observer, traces
        self._forgets, self._replayed = forgets, replayed

    def of_the_missing(self, calls: list[Call], kept: Iterable[Slot]) -> list[Slot]:
        """Those of `kept` that must start afresh too, so that their code runs again."""
        left = set(kept)
        dropped: list[Slot] = []
        calls = [call.within(self._traces) for call in calls]
        while True:
            more = left & {slot for call in calls for slot in (
                self._in_a_hook if call.hook else self._elsewhere)(call, left)}
            if not more:
                return dropped
            left -= more
            dropped += sorted(more)

    def _code(self, slot: Slot) -> Code:
        return own_code(self._observer.holder(slot[0]).kind)

    def _was_unset(self, slot: Slot) -> bool:
        return self._traces[slot].start is None or self._traces[slot].start is GONE

    def _needed(self, call: Call, kept: set[Slot]) -> list[Slot]:
        """What does not come back, and what the code does not simply assign again."""
        return [slot for slot in call.slots if slot not in kept and (slot in call.flags or (
            not self._forgets(slot) and slot[1] not in self._code(slot).always_assigned and (
                self._traces[slot].changes == 1
                or (self._was_unset(slot) and self._is_blind(slot)))))]

    def _is_blind(self, slot: Slot) -> bool:
        """Its code never asks whether it is set, so any other attribute may be what says so."""
        return slot[1] not in self._code(slot).tested

    def _elsewhere(self, call: Call, kept: set[Slot]) -> list[Slot]:
        """Outside a hook, as in a forward pass, only its own layer and those above can guard it."""
        observer = self._observer
        needed = [slot for slot in self._needed(call, kept) if not self._traces[slot].of_launch]
        above = {each.path for path, _ in needed for each in observer.holder(path).lineage}
        blind = {observer.owner(slot[0]) for slot in needed if self._is_blind(slot)}
        return [slot for slot in call.born if observer.owner(slot[0]) in blind or (
            self._traces[slot].changes == 1 and observer.owner(slot[0]) in above)]

    def _in_a_hook(self, call: Call, kept: set[Slot]) -> list[Slot]:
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
            return []
        blind = not_rebuilt or any(map(self._is_blind, {*needed} - {*call.flags}))
        return [*call.flags, *(slot for slot in effects if not traces[slot].busy),
                *(slot for slot in call.born if blind and slot in own)]

    def _is_up(self, flag: Slot) -> bool:
        """A file has only the flags that were fit to come back when it was saved."""
        return self._replayed is None and self._traces[flag].start is not self._observer.value(flag)
