"""Watches a run's modules, hooks and runner, and knows which of their attributes have changed."""
from __future__ import annotations

import contextlib
import io
from collections import Counter
from typing import Any, Iterator, NamedTuple

import torch

from ...base import attributes
from ...base.attributes import ATOMS
from ...base.contents import checksum, leaves
from ...base.patching import has_state, patched_names
from ...data.pipelines import transforms
from ...run.protocol import Run
from .holders import GONE, LAYER
from .survey import Marks, Slot, Survey
from .values import Encoder, UnsaveableError

# What the runners with cancel keep for a launch, and what MMCV's set in some versions only.
_NOT_THE_RUNNERS_STATE = frozenset({'should_stop', '_stepping', '_last_run', 'data_batch'})
_CHANGED = '_mm_trainhooks_changed'  # on the runner, which may train again in this process
_SMALL_BYTES = 2**20


class Effect(NamedTuple):
    """Of one call of a hook. `rebuilt` names what only that call can bring about."""

    rebuilt: list[str]
    replaces_only: bool  # so that a later call with the same effect makes this one needless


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


class Observer:
    """Build it before any hook has set itself up, and call `begin` once all have."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.survey = self._new_survey()
        self.survey.settle(sums=False)
        self.began = False
        # Saved from now on, even when they are back at the value that a launch starts with.
        self.sticky: set[Slot] = set()
        # Restored only under the same config, since they may follow from it.
        self.derived: set[Slot] = set()
        self._lasting: list[str] = []
        self._data: Survey | None = None
        # Of the latest loader, and of the first, to which MMCV's runners go back in each epoch.
        self._pipelines: dict[Any, list[str]] = {}

    def _new_survey(self, whole: bool = False) -> Survey:
        run = self._run
        survey = Survey(_outside_state, run.model, {
            **{f'any hook.{number}': hook for number, hook in enumerate(run.hooks)},
            **{f'the optimizer.{number}': each for number, each in enumerate(run.optimizers)},
            'the model': run.model, 'the wrapped model': run.wrapped_model,
            'the logger': run.logger, 'the loader': run.loader, 'the dataset': run.loader.dataset,
            **run.machinery})
        if whole:
            survey.add_model()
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
        """Tensors from a hook's set-up, which a later launch would make from other weights."""
        weights = None
        for (path, name), sums in self.survey.checksums().items():
            holder = self.survey.holders[path]
            if not (holder.ancestors or [holder])[-1].path.startswith('hook.') or (
                    early.first_mark((path, name)) == self.survey.first_mark((path, name))):
                continue
            weights = weights or set(map(checksum, self.survey.model_tensors().values()))
            tensors = [leaf for _, leaf in leaves(holder.fields()[name])
                       if isinstance(leaf, torch.Tensor)]
            if tensors and (weights.issuperset(sums) or sum(
                    each.numel() * each.element_size() for each in tensors) < _SMALL_BYTES):
                yield path, name

    def changed(self) -> list[Slot]:
        slots = {*self.sticky, *self.survey.changed()}
        slots.update(list(self.survey.changed_inside(slots)))
        setattr(self._run.runner, _CHANGED, slots)
        return sorted(slot for slot in slots if slot[0] in self.survey.holders)

    # What no checkpoint holds: the loader, its pipeline and the optimizer's groups.

    def _survey_data(self, root: Any) -> Survey:
        run = self._run
        survey = Survey(attributes.is_machinery, given={
            'model': run.model, **run.machinery, **foreign_hooks(run)})
        survey.add('data', root, frozenset({'_iterator'}))
        survey.settle(sums=False)
        return survey

    def _pipeline(self) -> list[str]:
        return [each.__class__.__name__ for each in transforms(self._run.loader.dataset)]

    def _note_data(self) -> None:
        loader = self._run.loader
        self._data = self._survey_data(loader.dataset) if foreign_hooks(self._run) else None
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

    @contextlib.contextmanager
    def between_epochs(self, at_end: bool) -> Iterator[list[Effect]]:
        """Around one hook's call. Afterwards the list holds its effect.

        At the end of an epoch hooks validate and write files, which a replay must not do. So
        there, only a change of the data, the optimizer or the layers counts.
        """
        run, effects = self._run, []  # type: ignore[var-annotated]
        self._lasting = self.data_changes()
        loader, groups = run.loader, self._groups()
        data, before = self._survey_data(loader), self.survey.marks()
        try:
            yield effects
        finally:
            self._note_data()
        rebuilt = [f'{path}.{name}' for path, name in data.changed()]
        numeric = any(type(data.first_mark(slot)) in (int, float) for slot in data.changed())
        rebuilt += ['the loader'] * (loader is not run.loader)
        others = ['the optimizer'] * (groups != self._groups())
        others += self._absorb(before, at_end)
        effects.append(Effect(rebuilt + others, not others and not numeric))

    def _groups(self) -> list[list[int]]:
        return [list(map(id, group['params'])) for optimizer in self._run.optimizers
                for group in optimizer.param_groups]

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
