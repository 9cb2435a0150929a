"""Notes the hooks that rebuilt something between epochs, and has a resume call them again."""
from __future__ import annotations

import functools
from typing import Any, Callable

from ..base.attributes import ATOMS, fields_of, is_the_stacks, put_field, set_by_the_stack
from ..base.contents import digest
from ..base.devices import gpu_or_none
from ..data.pipelines import transforms
from ..data.seeding import generator_states, restore_generators
from ..run.events import Position
from ..run.protocol import Run
from .observed.observer import Observer, foreign_hooks

BEGIN, END = 'before_train_epoch', 'after_train_epoch'
# On MMCV 1.x each falls back on a method that validation shares.
_METHODS = {BEGIN: (BEGIN, 'before_epoch'), END: (END, 'after_epoch')}
_MADE = '_mm_trainhooks_switches'  # on the runner, which may train again in this process


class Switches:
    """Each record has the hook, the stage, the position, and what the call began with."""

    def __init__(self, run: Run, observer: Observer) -> None:
        self._run = run
        self._observer = observer
        self._records: list[dict[str, Any]] = vars(run.runner).setdefault(_MADE, [])
        self._made_for_this_epoch: set[str] = set()
        self._first_atoms: dict[str, dict[str, Any]] = {}
        self._first_groups = [len(optimizer.param_groups) for optimizer in run.optimizers]
        # For each hook: the numbers that the start of this epoch changed, as they were before.
        self._counts: dict[str, dict[str, Any]] = {}
        self._saved_counts: dict[str, dict[str, Any]] = {}
        self._replaying = False

    def watch(self) -> None:
        """After the hooks' set-up."""
        run = self._run
        for path, hook in foreign_hooks(run).items():
            self._first_atoms[path] = _atoms(hook)
            for stage, names in _METHODS.items():
                if any(name in vars(base) for base in type(hook).__mro__ for name in names
                       if not is_the_stacks(base)):
                    # An iteration-based MMCV runner calls only the shared method.
                    name = names[run.stack == 'mmcv' and not run.by_epoch]
                    run.patches.wrap(hook, name, functools.partial(self._call, path, hook, stage))

    def _call(self, path: str, hook: Any, stage: str, method: Callable[..., Any], *args: Any,
              **kwargs: Any) -> Any:
        run = self._run
        if stage == BEGIN and path in self._made_for_this_epoch and not self._replaying:
            self._made_for_this_epoch.remove(path)
            return None
        for name, value in self._saved_counts.pop(path, {}).items() if stage == BEGIN else ():
            put_field(hook, name, value)
        before = _atoms(hook)
        record = {
            'hook': path, 'stage': stage, 'iter': run.runner.iter, 'epoch': run.runner.epoch,
            # Such as a count of epochs of its own, by which it decides.
            'fields': {name: value for name, value in before.items()
                       if [value] != [self._first_atoms[path].get(name)]},
            'generators': generator_states(gpu_or_none(run.device))}
        with self._observer.between_epochs(at_end=stage == END) as effects:
            result = method(*args, **kwargs)
        if stage == BEGIN:
            self._counts[path] = {name: value for name, value in before.items()
                                  if type(value) in (int, float) and vars(hook).get(name) != value}
        rebuilt, replaces_only = effects[0]
        if rebuilt and run.by_epoch:  # otherwise each launch makes this one call anyway
            if digest(record['generators']) == digest(generator_states(gpu_or_none(run.device))):
                record['generators'] = None
            # SwAVHook clears a flag that training set, which in a new model is clear already.
            record['must_repeat'] = bool(set(rebuilt) - {
                f'{owner}.{name}' for owner, name in self._observer.derived if owner != path})
            if all(name.startswith('data.dataset.pipeline') for name in rebuilt):
                record['pipeline'] = self._pipeline()
            self._note({**record, 'rebuilt': rebuilt}, replaces_only)
        return result

    def _pipeline(self) -> str:
        return digest([(each.__class__.__name__, _atoms(each))
                       for each in transforms(self._run.loader.dataset)])

    def _note(self, record: dict[str, Any], replaces_only: bool) -> None:
        def is_outdated(old: dict[str, Any]) -> bool:
            return all(old[key] == record[key] for key in ('hook', 'stage', 'rebuilt')) and (
                old['epoch'] == record['epoch'] - 1 and replaces_only)

        self._records[:] = [*(old for old in self._records if not is_outdated(old)), record]

    def state_dict(self) -> dict[str, Any]:
        return {'records': self._records, 'groups': self._added_groups(), 'counts': self._counts}

    def expect_epoch_again(self, saved: dict[str, Any]) -> None:
        """A hook that counts epochs by itself must not take it for the next one."""
        self._saved_counts = {path: counts for path, counts in saved['counts'].items()
                              if path not in self._made_for_this_epoch}

    def _added_groups(self) -> list[tuple[int, int, dict[str, Any]]]:
        """Whoever added them and whenever, they can be made again from their parameters' names."""
        added = [(number, index, group) for number, (optimizer, first) in enumerate(
            zip(self._run.optimizers, self._first_groups))
            for index, group in enumerate(optimizer.param_groups) if index >= first]
        names = {id(parameter): name
                 for name, parameter in (self._run.model.named_parameters() if added else ())}
        return [(number, index, {
            **{key: value for key, value in group.items() if type(value) in (*ATOMS, tuple)},
            'params': [names.get(id(parameter)) for parameter in group['params']]})
            for number, index, group in added]

    def _add_groups(self, groups: list[tuple[int, int, dict[str, Any]]]) -> None:
        parameters, optimizers = dict(self._run.model.named_parameters()), self._run.optimizers
        for number, index, group in groups:
            if number < len(optimizers) and len(optimizers[number].param_groups) == index and (
                    parameters.keys() >= set(group['params'])):
                optimizers[number].add_param_group(
                    {**group, 'params': [parameters[name] for name in group['params']]})

    def replay(self, saved: dict[str, Any], position: Position) -> list[str]:
        """Every rank enters, and calls what any rank noted: a switch may hold a collective.

        Returns what keeps the run from being exact, unless its config has changed.
        """
        run, hooks = self._run, foreign_hooks(self._run)
        own = {_moment(record): record for record in saved['records']}
        made = set(map(_moment, self._records))
        moments = {moment for rank in run.ranks.all_gather(list(own)) for moment in rank}
        order = list(hooks)
        for moment in sorted((each for each in moments if each[2] in hooks),
                             key=lambda each: (*each[:2], order.index(each[2]))):
            epoch, at_end, path, iteration = moment
            if moment not in made:
                self._replay_one(hooks[path], END if at_end else BEGIN,
                                 Position(iteration, epoch), own.get(moment, {}))
                # mmpretrain's SwitchRecipeHook catches up by itself, in before_train.
                if moment not in map(_moment, self._records) and (
                        own.get(moment, {}).get('pipeline') == self._pipeline()):
                    self._records.append(own[moment])
            if epoch == position.epoch and not at_end:
                self._made_for_this_epoch.add(path)
        self._add_groups(saved['groups'])
        remade = set(map(_moment, self._records))
        return [f'{path.split(".")[1]} did not repeat the switch that it made in epoch {epoch}'
                for (epoch, _, path, _), record in own.items()
                if record['must_repeat'] and _moment(record) not in remade]

    def _replay_one(self, hook: Any, stage: str, position: Position,
                    record: dict[str, Any]) -> None:
        run = self._run
        for name, value in record.get('fields', {}).items():
            put_field(hook, name, value)
        if record.get('generators'):
            restore_generators(record['generators'], gpu_or_none(run.device))
        self._replaying = True
        try:
            run.call_as_at(hook, stage, position)
        finally:
            self._replaying = False


def _atoms(hook: Any) -> dict[str, Any]:
    return {name: value for name, value in fields_of(hook).items()
            if type(value) in ATOMS and name not in set_by_the_stack(hook.__class__)}


def _moment(record: dict[str, Any]) -> tuple[int, bool, str, int]:
    return record['epoch'], record['stage'] == END, record['hook'], record['iter']
