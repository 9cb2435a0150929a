"""Finds what the user has edited since a checkpoint, and which saved values follow from that."""
from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple

from ...base.bytecode import own_code
from ...base.contents import digest, leaves
from ...run.protocol import Run
from .launch_values import is_time
from .observer import SET_UP, SWITCH, Call, Observer, Trace, foreign_hooks
from .snapshot import Array, Slot, kinds_in, marks_in

_SETTINGS = '_mm_trainhooks_settings'  # on the runner, which may train again in this process
_LENGTHS = {'max_epochs', 'max_iters', '_max_epochs', '_max_iters'}
_UNINITIALISED = {'empty', 'empty_like', 'new_empty'}


class Edits(NamedTuple):
    """How this launch differs from the one that saved."""

    config: bool = False  # anything in it that can change the weights
    inputs: bool = False  # the config of the model or of its data
    schedule: bool = False
    length: bool = False  # of the run
    seed: bool = False  # under which the model was built
    sizes: bool = False  # a part of `inputs` on which shapes may depend
    old_batch_size: int | None = None  # if this rank now gets other batches

    def may_reshape(self, change: Any, value: Any, live: Any) -> bool:
        """Whether `value` has a shape that this launch may not give it."""
        if change[0] == 'moved' or value is live or not (
                self.sizes or self.old_batch_size is not None):
            return False
        shapes = {tuple(leaf.shape) for _, leaf in leaves(live) if hasattr(leaf, 'shape')}
        return (type(value) is list and len(value) == self.old_batch_size) or any(
            getattr(leaf, 'ndim', 0) and tuple(leaf.shape) not in shapes
            for _, leaf in leaves(value))


class Judge:
    def __init__(self, run: Run, observer: Observer) -> None:
        self._run, self._observer = run, observer
        self._settings: dict[str, tuple[str, str]] = vars(run.runner).setdefault(_SETTINGS, {})
        self._shapes: set[tuple[int, ...]] = set()

    def is_like_weights(self, mark: Any) -> bool:
        self._shapes = self._shapes or {
            tuple(each.shape) for each in self._observer.state.model_tensors().values()}
        shapes = {each.shape for each in marks_in(mark) if type(each) is Array}
        return bool(shapes) and shapes <= self._shapes

    def _owners(self, path: str) -> list[str]:
        """What is on the runner or in the data, a hook has put there from its own settings."""
        owner = self._observer.owner(path)
        return list(foreign_hooks(self._run)) if owner in (*self._run.drivers, 'data') else [owner]

    def settings(self, traces: Mapping[Slot, Trace], calls: list[Call]) -> dict[str, Any]:
        paths = {*(owner for (path, _), trace in traces.items()
                   for owner in (*self._owners(path), *trace.authors)),
                 *(call.hook for call in calls if call.hook)}
        return {path: self._digests(path) for path in sorted(paths)}

    def _digests(self, path: str) -> tuple[str, str]:
        """Hashes the plain values that an owner was built with, and of its tensors."""
        observer = self._observer
        if path not in self._settings and observer.has(path):
            built = observer.as_built
            snapshot = built if path in built.holders else observer.snapshot(path)
            code = own_code(snapshot.holders[path].kind)
            marks = list(snapshot.with_contents(tuple(snapshot.starts[path].values())))
            self._settings[path] = digest(ascii([
                mark for mark in marks if type(mark) in (bool, int, float, str) and (
                    observer.launch.is_literal(mark, code) if type(mark) is str
                    else not is_time(mark, code))])), digest([
                        mark.checksum for mark in marks if type(mark) is Array])
        return self._settings.get(path, ('', ''))

    def _tensors_vary(self, path: str, edits: Edits) -> bool:
        """They differ by chance under another seed, and where `torch.empty` has made them."""
        return edits.seed or (not edits.config and self._observer.has(path)
                              and bool(_UNINITIALISED & self._observer.code_of(path).names))

    def _edited(self, paths: Iterable[str], saved: Mapping[str, Any], edits: Edits) -> bool:
        counts = {path: 1 if self._tensors_vary(path, edits) else 2 for path in paths}
        return any(path in saved and tuple(saved[path][:count]) != self._digests(path)[:count]
                   for path, count in counts.items())

    def heeds_start(self, slot: Slot, trace: Trace, saved: Mapping[str, Any], edits: Edits) -> bool:
        """Whether another start is an edit. One that follows from weights or chance need not be."""
        kinds = kinds_in(trace.start)
        made = trace.made
        if not (made or 'generator' in kinds or (edits.seed and kinds & {float, 'nest'})
                or (Array in kinds and self._tensors_vary(slot[0], edits))):
            return True
        if made == SET_UP and not trace.changes and type(trace.start) in (int, float):
            return True  # a lone number is a setting more often than a measure of the weights
        return self._edited(self._owners(slot[0]), saved, edits) or (
            made == SWITCH and edits.config) or (
            not self.is_like_weights(trace.start)
            and (edits.inputs or (edits.schedule and Array not in kinds)))

    def stale(self, traces: dict[Slot, Trace], calls: list[Call], saved: Mapping[str, Any],
              edits: Edits) -> dict[Slot, str]:
        """What was decided once from settings that have been edited since, with the reason."""
        hooks, owner = foreign_hooks(self._run), self._observer.owner
        edited = {path for path in saved if path.startswith('hook.') and (
            self._edited([path], saved, edits)
            or (edits.length and _LENGTHS & own_code(type(hooks.get(path))).names))}
        # The weights have come back with the work of these calls in them.
        settled = {slot for call in calls if call.trained for slot in call.slots}
        switched = {slot for slot, trace in traces.items() if edited.intersection(trace.authors)}
        restarted = edited & {author for slot in switched - settled
                              for author in traces[slot].authors}
        stale = dict.fromkeys([
            *switched, *(slot for call in calls if call.hook in edited for slot in call.flags),
            *(slot for slot, trace in traces.items() if trace.changes and not trace.has_arrays
              and owner(slot[0]) in restarted)],
            'starts afresh, because the hook that sets it has been edited or removed')
        for slot, trace in traces.items():
            if trace.first_step and trace.changes == 1 and (
                    self._edited(self._owners(slot[0]), saved, edits)
                    or (edits.schedule and trace.has_numbers and not trace.has_arrays)):
                stale[slot] = 'is made anew, because what it was made from has been edited'
        return {slot: why for slot, why in stale.items() if slot not in settled}
