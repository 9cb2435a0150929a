"""Notes what hooks switched between epochs, and has a resume switch it again.

Plain values are put back as they were. Anything else takes another call of the hook.
"""
from __future__ import annotations

import functools
import traceback
from typing import Any, Callable, Tuple

from ..base.attributes import ATOMS, fields_of, is_the_stacks, put_field, set_by_the_stack
from ..base.contents import digest
from ..base.devices import gpu_or_none
from ..data.pipelines import transforms
from ..data.seeding import generator_states, restore_generators
from ..run.events import Position
from ..run.protocol import Run
from .observed.observer import Effect, Observer, Stage, foreign_hooks
from .observed.values import MisfitError

BEGIN, END, VALIDATED = 'before_train_epoch', 'after_train_epoch', 'after_val_epoch'
_STAGES = {BEGIN: Stage.BEGIN, END: Stage.END, VALIDATED: Stage.AFTER_VALIDATION}
# On MMCV 1.x each falls back on a method that validation shares.
_METHODS = {BEGIN: (BEGIN, 'before_epoch'), END: (END, 'after_epoch'), VALIDATED: (VALIDATED,) * 2}
Moment = Tuple[int, int, str, int]  # the epoch, the stage, the hook and the iteration
_MADE = '_mm_trainhooks_switches'  # on the runner, which may train again in this process


class Switches:
    """Each record has the hook, the stage, the position, and what the call began and ended with."""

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
        self._replayed: dict[str, Any] | None = None  # the record whose call is being made again

    def watch(self) -> None:
        """After the hooks' set-up."""
        run = self._run
        for path, hook in foreign_hooks(run).items():
            self._first_atoms[path] = _atoms(hook)
            for stage, names in _METHODS.items():
                if (run.by_epoch or stage != VALIDATED) and any(
                        name in vars(base) for base in type(hook).__mro__ for name in names
                        if not is_the_stacks(base)):
                    # An iteration-based MMCV runner calls only the shared method.
                    name = names[run.stack == 'mmcv' and not run.by_epoch]
                    run.patches.wrap(hook, name, functools.partial(self._call, path, hook, stage))

    def _call(self, path: str, hook: Any, stage: str, method: Callable[..., Any], *args: Any,
              **kwargs: Any) -> Any:
        run = self._run
        if stage == BEGIN and path in self._made_for_this_epoch and self._replayed is None:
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
        # A call that is made again sees other weights and logs, and must end as it first did.
        first = self._replayed or next((each for each in self._records if stage == BEGIN
                                        and _moment(each)[:3] == _moment(record)[:3]), {})
        results = []
        effect = self._observer.between_epochs(lambda: results.append(method(*args, **kwargs)),
                                               _STAGES[stage], first.get('values'))
        if stage == BEGIN:
            self._counts[path] = {name: value for name, value in before.items()
                                  if type(value) in (int, float) and vars(hook).get(name) != value}
        # In an iteration-based run, each launch makes this one call anyway.
        if effect and effect.rebuilt and run.by_epoch:
            self._note(record, effect)
        return results[0]

    def _pipeline(self) -> str:
        return digest([(each.__class__.__name__, _atoms(each))
                       for each in transforms(self._run.loader.dataset)])

    def _note(self, record: dict[str, Any], effect: Effect) -> None:
        rebuilt = effect.rebuilt
        if digest(record['generators']) == digest(generator_states(gpu_or_none(self._run.device))):
            record['generators'] = None
        # SwAVHook clears a flag that training set, which in a new model is clear already.
        record['must_repeat'] = bool(set(rebuilt) - {
            f'{owner}.{name}' for owner, name in self._observer.derived if owner != record['hook']})
        if all(name.startswith('data.dataset.pipeline') for name in rebuilt):
            record['pipeline'] = self._pipeline()
        record.update(rebuilt=rebuilt, values=effect.changes.values, needs_call=effect.needs_call,
                      too_large=effect.changes.too_large)

        def is_like(old: dict[str, Any]) -> bool:
            return all(old[key] == record[key] for key in ('hook', 'stage', 'rebuilt'))

        self._records[:] = [old for old in self._records if not (
            is_like(old) and old['epoch'] == record['epoch'] - 1 and effect.replaces_only)]
        for old in reversed(self._records) if not effect.needs_call else ():
            if _needs_call(old):
                break  # it may build on the values before it
            if is_like(old):
                old['values'] = []
        self._records.append(record)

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

    def replay(self, saved: dict[str, Any], position: Position, same_config: bool) -> list[str]:
        """Every rank enters, and calls what any rank noted: a switch may hold a collective.

        Under another config, hooks decide anew how each epoch begins. Returns what keeps the run
        from being exact under the same one.
        """
        run, hooks = self._run, foreign_hooks(self._run)
        own = {_moment(record): record if same_config or record['stage'] != BEGIN else
               {**record, 'values': [], 'needs_call': True} for record in saved['records']}
        made, order, gaps = set(map(_moment, self._records)), list(hooks), {}
        calls = {moment for rank in run.ranks.all_gather(
            [moment for moment, record in own.items() if _needs_call(record)]) for moment in rank}
        for moment in sorted((each for each in {*own, *calls} if each[2] in hooks),
                             key=lambda each: (*each[:2], order.index(each[2]))):
            epoch, stage, path, _ = moment
            record = own.get(moment, {})
            try:
                if moment in calls and moment not in made:
                    self._call_again(hooks[path], moment, record)
                elif moment not in made:
                    self._put_back(record)
            except Exception as error:
                run.logger.warning(traceback.format_exc())
                gaps[moment] = ('cannot be put back' if isinstance(error, MisfitError) else
                                f'raised {type(error).__name__} when it was repeated')
            if moment in calls and (epoch, stage) == (position.epoch, Stage.BEGIN) and (
                    moment not in gaps):
                self._made_for_this_epoch.add(path)
        self._add_groups(saved['groups'])
        remade = {_moment(record): record for record in self._records}
        for moment, record in own.items():
            if record['must_repeat'] and moment not in remade:
                gaps.setdefault(moment, 'was not repeated')
            elif record.get('too_large') not in (None, remade.get(moment, {}).get('too_large')):
                gaps.setdefault(moment, 'gave other values, and the first were too large to keep')
        return [f'the switch that {path.split(".")[1]} made in epoch {epoch} {what}'
                for (epoch, _, path, _), what in gaps.items()]

    def _put_back(self, record: dict[str, Any]) -> None:
        if record['values']:
            self._observer.between_epochs(lambda: None, _STAGES[record['stage']], record['values'])
        self._records.append(record)

    def _call_again(self, hook: Any, moment: Moment, record: dict[str, Any]) -> None:
        run, (epoch, stage, _, iteration) = self._run, moment
        for name, value in record.get('fields', {}).items():
            put_field(hook, name, value)
        if record.get('generators'):
            restore_generators(record['generators'], gpu_or_none(run.device))
        self._replayed = record
        try:
            run.call_as_at(hook, END if stage == Stage.END else BEGIN, Position(iteration, epoch))
        finally:
            self._replayed = None
        # mmpretrain's SwitchRecipeHook catches up by itself, in before_train.
        if moment not in map(_moment, self._records) and record.get('pipeline') == self._pipeline():
            self._records.append(record)


def _needs_call(record: dict[str, Any]) -> bool:
    return record.get('needs_call', True)


def _atoms(hook: Any) -> dict[str, Any]:
    return {name: value for name, value in fields_of(hook).items()
            if type(value) in ATOMS and name not in set_by_the_stack(hook.__class__)}


def _moment(record: dict[str, Any]) -> Moment:
    return record['epoch'], int(_STAGES[record['stage']]), record['hook'], record['iter']
