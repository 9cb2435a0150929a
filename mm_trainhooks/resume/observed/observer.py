"""Watches a run's modules, hooks and runner, and knows which of their attributes have changed."""
from __future__ import annotations

import enum
import io
from collections import Counter
from typing import Any, Callable, Iterator, NamedTuple

import torch

from ...base import attributes, torch_internals
from ...base.attributes import ATOMS
from ...base.contents import bytes_in, leaves
from ...base.known_classes import ON_ANY_STEPPER
from ...base.patching import has_state, patched_names
from ...data.pipelines import transforms
from ...run.protocol import Run
from .holders import GONE, LAYER
from .surroundings import Changes, Surroundings, Values, survey_data
from .survey import Marks, Slot, Survey
from .values import Encoder, UnsaveableError

# What the runners with cancel keep for a launch, and what MMCV's set in some versions only.
_NOT_THE_RUNNERS_STATE = frozenset({'should_stop', '_stepping', '_last_run', 'data_batch'})
_CHANGED = '_mm_trainhooks_changed'  # on the runner, which may train again in this process
_SMALL_BYTES = 2**20
_EARLIEST_DATE = 1e9  # as `time.time()` gives it


class Stage(enum.IntEnum):
    """In the order in which they come, for one value of the runner's `epoch`."""

    AFTER_VALIDATION = -1
    BEGIN = 0
    END = 1


class Effect(NamedTuple):
    """Of one call of a hook. `rebuilt` names what it changed outside the carried state."""

    rebuilt: list[str]
    replaces_only: bool  # so that a later call with the same effect makes this one needless
    changes: Changes
    needs_call: bool  # or the values of `changes` stand for it


def foreign_hooks(run: Run) -> dict[str, Any]:
    """Those of the project and its toolbox, numbered within their class."""
    counts: Counter[str] = Counter()
    hooks = {}
    for hook in run.hooks:
        if not attributes.is_the_stacks(type(hook)):
            name = type(hook).__name__
            hooks[f'hook.{name}.{counts[name]}'] = hook
            counts[name] += 1
    return hooks


def _outside_state(kind: type) -> bool:
    return attributes.is_machinery(kind) or attributes.loads_data(kind) or issubclass(kind, Run)


def is_flag(*marks: Any) -> bool:
    return all(mark is None or mark is GONE or type(mark) is bool for mark in marks) and any(
        type(mark) is bool for mark in marks)


def _is_table_of_floats(value: Any) -> bool:
    """Such as a norm for each layer. One or two are more often times, which belong to a launch."""
    items = value.values() if isinstance(value, dict) else value
    return type(value) in (list, tuple, dict) and len(value) > 2 and all(
        type(item) is float and abs(item) < _EARLIEST_DATE for item in items)


class Observer:
    """Build it before any hook has set itself up, and call `begin` once all have."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.survey = self._new_survey()
        self.survey.settle(sums=False)
        self._early_modules = {module: dict(vars(module)) for module in run.model.modules()}
        self.began = False
        # Saved from now on, even when they are back at the value that a launch starts with.
        self.sticky: set[Slot] = set()
        # Restored only under the same config, since they may follow from it.
        self.derived: set[Slot] = set()
        self._lasting: list[str] = []
        self._unaware: tuple[Any, list[str]] | None = None  # workers, and what they have missed
        self._data: Survey | None = None
        # Of the latest loader, and of the first, to which MMCV's runners go back in each epoch.
        self._pipelines: dict[Any, list[str]] = {}

    def _new_survey(self, whole: bool = False) -> Survey:
        run = self._run
        survey = Survey(_outside_state, run.model, {
            **{f'any hook.{number}': hook for number, hook in enumerate(run.hooks)},
            **run.steppers,
            'the model': run.model, 'the wrapped model': run.wrapped_model,
            'the logger': run.logger, 'the loader': run.loader, 'the dataset': run.loader.dataset,
            **run.machinery})
        if whole:
            survey.add_model()
            for path, stepper in run.steppers.items():
                kind = stepper.__class__
                if not attributes.is_the_stacks(kind) and attributes.package_of(kind) != 'torch':
                    survey.add(path, stepper, attributes.set_by_the_stack(kind) | ON_ANY_STEPPER)
        for path, owner in {**foreign_hooks(run), **(run.drivers if whole else {})}.items():
            if not has_state(owner):  # then it has said what its state is
                survey.add(path, owner, attributes.set_by_the_stack(owner.__class__)
                           | (_NOT_THE_RUNNERS_STATE if path in run.drivers else frozenset()))
        return survey

    def begin(self) -> None:
        early, self.survey = self.survey, self._new_survey(whole=True)
        self.survey.settle()
        self.began = True
        self.derived = set(self._made_from_weights_or_chance(early))
        self.sticky = self.derived | vars(self._run.runner).get(_CHANGED, set())
        self._note_data()

    def _made_from_weights_or_chance(self, early: Survey) -> Iterator[Slot]:
        """Values from a hook's set-up, which a later launch would make from other weights."""
        modules, self._early_modules = self._early_modules, {}
        shapes = {each.shape for each in self.survey.model_tensors().values()}
        for path, holder in self.survey.holders.items():
            of_hook = (holder.ancestors or [holder])[-1].path.startswith('hook.')
            before = modules.get(holder.instance) if holder.in_model else None
            if before is not None:
                new = {name: value for name, value in vars(holder.instance).items()
                       if value is not before.get(name) and name in holder.fields()}
            else:
                new = {name: value for name, value in holder.fields().items()
                       if early.first_mark((path, name)) != self.survey.first_mark((path, name))
                       } if of_hook else {}
            for name, value in new.items():
                if (path, name) in self.survey.checksums():
                    tensors = [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
                    if tensors and (all(each.shape in shapes for each in tensors)
                                    or sum(map(bytes_in, tensors)) < _SMALL_BYTES):
                        yield path, name
                elif _is_table_of_floats(value):
                    yield path, name

    def changed(self) -> list[Slot]:
        slots = {*self.sticky, *self.survey.changed()}
        slots.update(list(self.survey.changed_inside(slots)))
        setattr(self._run.runner, _CHANGED, slots)
        return sorted(slot for slot in slots if slot[0] in self.survey.holders)

    # What no checkpoint holds: the loader, its pipeline and the optimizer's groups.

    def _pipeline(self) -> list[str]:
        return [each.__class__.__name__ for each in transforms(self._run.loader.dataset)]

    def _note_data(self) -> None:
        loader, hooks = self._run.loader, foreign_hooks(self._run)
        self._data = survey_data(self._run, loader.dataset, hooks) if hooks else None
        if self._data:
            self._data.settle(sums=False)
        self._pipelines = {**dict(list(self._pipelines.items())[:1]), loader: self._pipeline()}

    def data_changes(self) -> list[str]:
        """Since the last epoch began. Without workers, transforms also change by themselves."""
        counts = {'epoch': self._run.position.epoch, 'iter': self._run.position.iter}
        pipeline = self._pipelines.get(self._run.loader)
        names = ['the loader'] if pipeline is None else (
            ['the pipeline'] * (pipeline != self._pipeline()))
        for path, name in self._data.changed() if self._data else ():
            holder = self._data.holders[path]  # type: ignore[union-attr]
            value = holder.fields().get(name)
            if type(value) is int and any(
                    word in name and abs(value - count) <= 1 for word, count in counts.items()):
                continue  # it is told the position, in a resumed launch as in any
            if name not in patched_names(holder.instance) and all(type(item) in ATOMS for item in (
                    value if isinstance(value, (list, tuple)) else [value])):
                names.append(holder.label(name))
        return list(dict.fromkeys([*self._lasting, *names]))

    def unseen_by_workers(self) -> list[str]:
        """Changes of the dataset that persistent workers lack, and a resume's will have."""
        workers, names = self._unaware or (None, [])
        return names if workers is torch_internals.persistent_iterator(self._run.loader) else []

    def between_epochs(self, call: Callable[[], None], stage: Stage,
                       values: Values | None = None) -> Effect | None:
        """Makes one hook's call, and then gives its surroundings `values`.

        At the end of an epoch hooks validate and write files, which a replay must not do. So
        there, only a change of the data, the optimizer or the layers counts. A call after a
        validation cannot be made again, so it has an effect only if values can stand for it.
        """
        run = self._run
        lasting, loader, parts = self.data_changes(), run.loader, self._moving_parts()
        surroundings = Surroundings(run, foreign_hooks(run))
        before = {} if stage == Stage.AFTER_VALIDATION else self.survey.marks()
        call()
        surroundings.put(values or [])
        changes = surroundings.changes()
        if stage == Stage.AFTER_VALIDATION and (
                len(changes.values) < len(changes.slots) or loader is not run.loader):
            return None
        self._lasting = lasting
        self._note_data()
        self._note_workers(surroundings.labels(changes.slots, 'data.dataset'))
        rebuilt = [f'{path}.{name}' for path, name in changes.slots]
        if stage == Stage.AFTER_VALIDATION:
            return Effect(rebuilt, True, changes, needs_call=False)
        rebuilt += ['the loader'] * (loader is not run.loader)
        others = ['the optimizer'] * (parts != self._moving_parts())
        others += self._absorb(before, stage == Stage.END)
        return Effect(rebuilt + others, not others and not changes.of_numbers, changes,
                      needs_call=bool(others) or loader is not run.loader or not changes.is_whole)

    def _note_workers(self, names: list[str]) -> None:
        workers = torch_internals.persistent_iterator(self._run.loader)
        if workers is not None and names:
            self._unaware = workers, list(dict.fromkeys([*self.unseen_by_workers(), *names]))

    def _moving_parts(self) -> list[list[int]]:
        run = self._run
        return [list(map(id, parts)) for parts in (
            run.hooks, run.steppers.values(), run.schedulers,
            *(group['params'] for each in run.optimizers for group in each.param_groups))]

    def _absorb(self, before: Marks, at_end: bool) -> list[str]:
        """What a replay will make again becomes the new starting point."""
        survey, now = self.survey, self.survey.marks()
        remade, flags = [], []
        for path, name in survey.changed(before, now):
            value = survey.holders[path].fields().get(name, GONE)
            if now[path].get(name).__class__ is object:
                continue  # an iterator, which always counts as changed
            try:
                Encoder(survey).encode(value)
            except UnsaveableError:
                if not at_end or path.startswith('model'):
                    remade.append((path, name))
                continue
            self.sticky.add((path, name))
            if is_flag(before[path].get(name, GONE), value) and not at_end:
                self.derived.add((path, name))
                flags.append((path, name))  # it may guard something that we cannot see
        if any(name.startswith(LAYER) for _, name in remade):
            survey.add_model()
        self.sticky.difference_update(remade)
        survey.settle(remade, sums=False)
        # Opening last epoch's file again would empty it.
        return [f'{path}.{name}' for path, name in (*remade, *flags) if path in survey.holders
                and not isinstance(survey.holders[path].fields().get(name), io.IOBase)]
