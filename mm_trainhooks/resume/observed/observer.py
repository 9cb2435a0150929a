"""Knows which attributes a run has changed, how often, and in which call of a hook."""
from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Container

import torch

from ...base import attributes, torch_internals
from ...base.bytecode import Code, own_code, stock_code
from ...base.known_classes import BOOKKEEPERS, ON_ANY_STEPPER, START_OF_ESTIMATE
from ...base.patching import class_names, has_state, numbered
from ...run.events import Listener, Step
from ...run.protocol import Run
from .holders import GONE, TRAINABLE, Holder
from .launch_values import LaunchValues, are_predictions, texts_in
from .snapshot import Array, AttributeSnapshot, Keyed, Slot, kinds_in

SET_UP, SWITCH = 'set-up', 'switch'
# What the runners with cancel keep for a launch, and what MMCV's set in some versions only.
_NOT_THE_RUNNERS_STATE = frozenset({'should_stop', '_stepping', '_last_run', 'data_batch'})
_STARTS = '_mm_trainhooks_starts'  # on the runner, which may train again in this process
_MOST_CHANGES_FOLLOWED = 4


@dataclass
class Trace:
    """The history of one attribute."""

    start: Any  # its first mark
    changes: int = 0
    made: str | None = None  # by code that runs again in each launch
    first_step: bool = False  # has set it
    has_numbers: bool = False  # these two are of the value that it was first set to
    has_arrays: bool = False
    authors: list[str] = field(default_factory=list)  # the hooks that change it from outside
    busy: bool = False  # it changes all the time, so it is no longer compared
    each_step: bool = False  # a hook assigns it in step after step
    of_launch: bool = False
    iteration: int = -2  # of its latest change inside a step
    texts: dict[str, Any] = field(default_factory=dict)  # by place; None once that has changed

    def note_texts(self, value: Any) -> set[Any]:
        """Returns the named parts of `value` that have held one text since they were first seen."""
        now = texts_in(value)
        self.texts = {place: text if self.texts.get(place, text) == text else None
                      for place, text in now.items()}
        return {text for place, text in self.texts.items() if place and not place.endswith(']')}


@dataclass
class Call:
    """What changed in one call of a hook or, without `hook`, between two such calls."""

    hook: str | None
    slots: list[Slot]
    born: list[Slot]  # those that changed for the first time
    flags: list[Slot]  # those of the hook's own that flipped
    trained: bool = False  # it changed weights, or an optimizer
    rebuilt: list[str] = field(default_factory=list)  # the names of structure
    replay: Any = None  # the key of the switch that rebuilds that

    def within(self, kept: Container[Slot], rename: Callable[[Any], Any] = tuple) -> Call:
        slots, born, flags = ([slot for slot in map(rename, each) if slot in kept]
                              for each in (self.slots, self.born, self.flags))
        return replace(self, slots=slots, born=born, flags=flags)


def foreign_hooks(run: Run) -> dict[str, Any]:
    """Returns the hooks of the project and its toolbox."""
    return numbered('hook', [hook for hook in run.hooks
                             if not attributes.is_the_stacks(type(hook))])


def _outside_state(kind: type) -> bool:
    return attributes.is_machinery(kind) or attributes.loads_data(kind) or issubclass(kind, Run)


def _is_setting(value: Any) -> bool:
    if type(value) in (list, tuple) or issubclass(type(value), dict):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return type(value) in attributes.ATOMS


def _flipped(old: Any, new: Any) -> bool:
    if type(old) is type(new) is Keyed:
        pairs = [(old.items.get(key, GONE), item) for key, item in new.items.items()]
        return any(_flipped(*pair) for pair in pairs if pair[0] != pair[1])
    return type(new) is bool and (old is None or old is GONE or type(old) is bool)


class Observer(Listener):
    """Build it before any hook has set itself up, and call `begin` once all have."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.began = False
        self.as_built = self.state = self._snapshot_state()
        self.settings = AttributeSnapshot(attributes.is_machinery)
        self.data = AttributeSnapshot(attributes.is_machinery)
        self.launch = LaunchValues(run)
        self.made: dict[Slot, str] = {}
        self.traces: dict[Slot, Trace] = {}
        self.calls: list[Call] = []
        self.steps = self.looks = 0
        self.in_steps: list[str] = []  # the hooks that act inside a step
        self.renewed: dict[str, list[Slot]] = {}  # by each hook, as this epoch began
        self._loader: Any = None
        self._unseen: dict[Slot, Any] = {}  # with the workers that were running at the change
        self._validating = False

    @property
    def snapshots(self) -> tuple[AttributeSnapshot, ...]:
        return self.state, self.settings, self.data

    def has(self, path: str) -> bool:
        return any(path in each.holders for each in self.snapshots)

    def snapshot(self, path: str) -> AttributeSnapshot:
        return next(each for each in self.snapshots if path in each.holders)

    def holder(self, path: str) -> Holder:
        return self.snapshot(path).holders[path]

    def owner(self, path: str) -> str:
        """The layer, the hook or the runner to which an object belongs."""
        lineage = self.holder(path).lineage
        return next((each for each in lineage if each.in_model), lineage[-1]).path

    def code_of(self, path: str) -> Code:
        return own_code(self.holder(self.owner(path)).kind)

    def value(self, slot: Slot) -> Any:
        return self.holder(slot[0]).fields().get(slot[1], GONE)

    def start(self, slot: Slot) -> Any:
        if slot in self.traces:
            return self.traces[slot].start
        return self.snapshot(slot[0]).start(slot)

    def canonical(self, slot: Slot) -> Slot:
        """Another launch may have met its object in another place first."""
        path, name = slot
        return path if self.has(path) else self.state.name_of(self.state.find(path)) or path, name

    def _snapshot_state(self) -> AttributeSnapshot:
        run = self._run
        snapshot = AttributeSnapshot(_outside_state, run.model, {
            # Stored files may name a hook by its place. New ones use the names of the next line,
            # which stay the same when the config gains a hook.
            **{f'any hook.{number}': hook for number, hook in enumerate(run.hooks)},
            **numbered('any hook', run.hooks),
            **run.steppers,
            'the model': run.model, 'the wrapped model': run.wrapped_model,
            'the logger': run.logger, 'the loader': run.loader, 'the dataset': run.loader.dataset,
            **run.machinery})
        snapshot.add_model()
        for path, stepper in run.steppers.items():
            kind = type(stepper)
            if not attributes.is_the_stacks(kind) and attributes.package_of(kind) != 'torch':
                snapshot.add(Holder(path, stepper,
                                  ignored=stock_code(kind).assigned | ON_ANY_STEPPER))
        self._add_hooks(snapshot, run.drivers)
        snapshot.settle()
        return snapshot

    def _add_hooks(self, snapshot: AttributeSnapshot, drivers: dict[str, Any]) -> None:
        for path, owner in {**foreign_hooks(self._run), **drivers}.items():
            if path not in snapshot.holders and not has_state(owner):  # or it declares its state
                snapshot.add(Holder(path, owner, ignored=stock_code(type(owner)).assigned | (
                    _NOT_THE_RUNNERS_STATE if path in drivers else frozenset())))

    def _snapshot_settings(self) -> None:
        """What the stack gives its hooks and wrappers before training, and then only reads."""
        run = self._run
        hooks = [hook for hook in run.hooks if not isinstance(hook, Listener)]
        hooks.sort(key=lambda hook: not attributes.is_the_stacks(type(hook)))
        for path, owner in {**run.steppers, **numbered('stock', hooks)}.items():
            code, keeps_books = stock_code(type(owner)), bool(class_names(owner) & BOOKKEEPERS)
            fields = {name: value for name, value in attributes.fields_of(owner).items()
                      if name in code.assigned - code.reassigned - ON_ANY_STEPPER}
            self.settings.add(Holder(path, owner, only=[
                name for name, value in fields.items()
                if (type(value) in (bool, int, float) and name != START_OF_ESTIMATE
                    if keeps_books else _is_setting(value))]))
            for name, value in fields.items():  # as EMAHook's average
                if isinstance(value, torch.nn.Module) and not self.state.name_of(value):
                    self.settings.add(Holder(f'{path}.{name}', value, only=[
                        name for name, value in vars(value).items()
                        if type(value) in (int, float)]))
        self.settings.settle()

    def _snapshot_data(self) -> list[Slot]:
        run = self._run
        hooks, self._loader = foreign_hooks(run), run.loader
        self.data = AttributeSnapshot(attributes.is_machinery,
                           given={'model': run.model, **run.machinery, **hooks})
        if hooks:
            self.data.add(Holder('data', run.loader, ignored=frozenset({'_iterator'})))
        return self.data.settle()

    def begin(self) -> None:
        early, self.state, self.began = self.as_built.starts, self._snapshot_state(), True
        self._snapshot_settings()
        self._snapshot_data()
        self._note_made([(path, name) for path, marks in self.state.starts.items()
                         for name, mark in marks.items()
                         if mark != early.get(path, {}).get(name, GONE)], SET_UP)
        for slot, trace in vars(self._run.runner).get(_STARTS, {}).items():
            if trace.changes and self.has(slot[0]):
                self.traces[slot] = trace
        setattr(self._run.runner, _STARTS, self.traces)
        self._run.listen(self)

    def _note_made(self, slots: list[Slot], how: str) -> None:
        """A later launch makes these from other weights, so what may follow from those is kept."""
        for path, name in slots:
            holder, snapshot = self.holder(path), self.snapshot(path)
            self.made[path, name], start = how, snapshot.start((path, name))
            kinds = kinds_in(start)
            measured = {Array} if holder.is_module else {Array, float, 'nest'}
            if (path, name) in self.traces:
                self.traces[path, name].start, self.traces[path, name].made = start, how
            elif (snapshot is self.state or path.startswith('data.dataset')) and (
                    kinds & measured or (type(start) is int and path.count('.') == 2
                                         and path.startswith('hook.'))):
                self.traces[path, name] = Trace(start, made=how)

    def take_as_built(self, slots: list[Slot]) -> None:
        """A replay will make these again, so they become the new starting point."""
        for slot in slots:
            self.traces.pop(slot, None)
        self._add_hooks(self.state, {})
        self.state.add_model()
        made = self.state.settle(slot for slot in slots if slot[0] in self.state.holders)
        if self._loader is not self._run.loader or any(
                path in self.data.holders for path, _ in slots):
            made += self._snapshot_data()
        self._note_made(made, SWITCH)
        for slot in [slot for slot in self.traces if not self.has(slot[0])]:
            del self.traces[slot]

    def look(self, hook: str | None = None, touched: Container[Slot] | None = None,
             whole: bool = True) -> Call:
        """Note all that has changed since the last look.

        Inside a step, `touched` has what the hook is known to have assigned. The rest of the data
        is then taken to have changed by itself. Without `whole`, only data and settings count.
        """
        if hook is None and self._loader is not self._run.loader:
            self.take_as_built([])  # MMCV's runners go back to their first loader in each epoch
        self.looks += 1
        busy = {slot for slot, trace in self.traces.items() if trace.busy}
        changed = self.state.changes(busy) if whole else {}
        changed.update(self.settings.changes(busy))
        for slot, marks in self.data.changes(busy).items():
            if (hook and (touched is None or slot in touched)) or (
                    type(marks[0]) is Array and slot[0].startswith('data.dataset')):
                changed[slot] = marks
                self._unseen[slot] = self._workers(started=touched is not None)
        call = Call(hook, list(changed), [], [])
        for slot, marks in changed.items():
            self._note_change(slot, call, marks)
        if call.born or call.flags:
            self.calls = [old for old in self.calls if old.born or (old.hook, old.flags) != (
                hook, call.flags)] + [call]
        return call

    def _workers(self, started: bool) -> Any:
        loader = self._run.loader
        return torch_internals.persistent_iterator(loader) or (
            started and loader.num_workers and ('of epoch', self._run.position.epoch))

    def unseen_by_workers(self) -> list[Slot]:
        """Changes of the dataset that the running workers lack, and a resume's will have."""
        return [slot for slot, workers in self._unseen.items() if slot in self.traces
                and slot[0].startswith('data.dataset') and workers
                and workers == self._workers(True)]

    def _note_change(self, slot: Slot, call: Call, marks: tuple[Any, Any]) -> None:
        holder = self.holder(slot[0])
        trace = self.traces.setdefault(slot, Trace(self.start(slot), made=self.made.get(slot)))
        trace.changes += 1
        trace.busy = trace.changes > 1 and (
            call.hook is None or (self.steps < 2 and self._run.step is not None))
        code, owner = own_code(holder.kind), self.owner(slot[0])
        if _flipped(*marks):
            trace.of_launch = holder.instance is holder.kind  # it says what this process has done
        # A stage, as in `if self.stage != 2`, is a flag too. One that is not read guards nothing.
        if call.hook and owner in (call.hook, *self._run.drivers) and (
                slot[1] not in code.unread) and (
                _flipped(*marks) or (type(marks[1]) in (int, str)
                                     and slot[1] in code.compared - code.counted)):
            call.flags.append(slot)
        authors = [call.hook] if call.hook else self._suspects(slot) if trace.changes == 1 else []
        trace.authors = sorted({*trace.authors, *authors} - {owner})
        if trace.changes == 1:
            call.born.append(slot)
            value = self.value(slot)
            trace.first_step = not self.steps
            trace.note_texts(value)
            if self._validating and owner.startswith('model'):  # such as the name of a scene
                self.launch.harmless.update(texts_in(value).values())
            kinds = kinds_in(marks[1])
            trace.has_numbers, trace.has_arrays = bool(kinds & {int, float, 'text'}), Array in kinds
            trace.of_launch |= self._validating and call.hook is None and (
                slot[0] in self.state.holders and are_predictions(value))
            trace.busy = 'iterator' in kinds

    def _suspects(self, slot: Slot) -> list[str]:
        """Inside a step, a hook with no state of its own shows only by what its code names."""
        if self.steps < 2 or slot[1] in own_code(self.holder(slot[0]).kind).reassigned:
            return []
        names = {'requires_grad', 'requires_grad_'} if slot[1] == TRAINABLE else {slot[1]}
        return [path for path, hook in foreign_hooks(self._run).items()
                if path in self.in_steps and names & own_code(type(hook)).names]

    def note_assigned(self, slots: list[Slot]) -> None:
        """What a hook assigns in step after step is plain state, and guards nothing."""
        now = self._run.runner.iter
        for slot in slots:
            trace = self.traces.setdefault(slot, Trace(self.start(slot)))
            trace.changes = max(trace.changes, 1 + (trace.iteration >= 0))
            trace.busy |= trace.changes >= _MOST_CHANGES_FOLLOWED
            if now - trace.iteration <= 1:
                trace.busy = trace.each_step = True
                for call in self.calls:
                    call.flags = [each for each in call.flags if each != slot]
            trace.iteration = now

    def adopt(self, traces: dict[Slot, Trace], calls: list[Call]) -> None:
        """These attributes were just restored, and have this history."""
        for snapshot in self.snapshots:
            snapshot.sums.clear()
            snapshot.changes({slot for slot, trace in traces.items() if trace.busy})
        self.traces.update(traces)
        self.calls = [*calls, *(call for call in self.calls
                                if not traces.keys() >= {*call.born, *call.flags})]

    # After two steps it is known what the model changes by itself, and what each hook does.

    def on_step_outputs(self, run: Run, step: Step) -> None:
        if self.steps < 2:
            self.launch.harmless.update(texts_in(step.batch).values())
            self.look()

    def on_step_end(self, run: Run, step: Step) -> None:
        if self.steps < 2:
            self.look()
        self.steps += 1

    def on_validation_begin(self, run: Run) -> None:
        self.look()
        self._validating = True

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        self.look()
        self._validating = False
