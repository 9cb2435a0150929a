"""Follows the calls of a project's hooks, and repeats those that rebuilt the run's structure."""
from __future__ import annotations

import contextlib
import functools
import traceback
from typing import Any, Callable, Tuple

from ..base.attributes import ATOMS, is_the_stacks, put_field
from ..base.contents import digest
from ..base.devices import gpu_or_none
from ..base.patching import class_names
from ..base.text import name_some
from ..base.torch_internals import callbacks_of
from ..data.pipelines import nested_datasets, transforms
from ..data.seeding import generator_states, restore_generators
from ..run.events import Position
from ..run.protocol import Run
from .hook_files import EpochFiles, in_scratch_folder
from .observed.carrier import AttributeSaver
from .observed.observer import Call, Observer, foreign_hooks
from .observed.values import Decoder, Found
from .observed.watching import GROUPS, Watcher

BEGIN, END, VALIDATED = 'before_train_epoch', 'after_train_epoch', 'after_val_epoch'
_ORDER = {VALIDATED: -1, BEGIN: 0, END: 1}  # for one value of the runner's `epoch`
_IN_A_STEP = ('before_train_iter', 'after_train_iter')
_FOR_WANT_OF_STATE = (AttributeError, LookupError, TypeError, ValueError)
Key = Tuple[int, int, str, int]  # the epoch, the stage, the hook and the iteration
_MADE = '_mm_trainhooks_switches'  # on the runner, which may train again in this process


def _key(record: dict[str, Any]) -> Key:
    return record['epoch'], _ORDER[record['stage']], record['hook'], record['iter']


class Switches:
    """Each record has the hook, the stage, the position, and what the call began with."""

    def __init__(self, run: Run, observer: Observer, carrier: AttributeSaver,
                 forget: tuple[str, ...]) -> None:
        self._run, self._observer, self._carrier = run, observer, carrier
        self._forget = {name.lower() for name in forget}
        self._watcher = Watcher(run, observer)
        self._files = EpochFiles(run)
        self._records: list[dict[str, Any]] = vars(run.runner).setdefault(_MADE, [])
        self._first_groups = [len(optimizer.param_groups) for optimizer in run.optimizers]
        self._watched: set[str] = set()
        self._calling = False
        # For each hook: the numbers that the start of this epoch changed, as they were before.
        self._counts: dict[str, dict[str, Any]] = {}
        self._saved: dict[str, Any] = {}  # of the epoch that hooks are about to begin again
        self._begun: set[str] = set()  # the hooks for which a replay has begun this epoch
        self._resumed_epoch: int | None = None
        self._resting: set[str] = set()  # the hooks that cannot go on in the middle of that epoch
        self.gaps: list[str] = []

    def _method(self, stage: str) -> str:
        """An iteration-based MMCV runner calls only the method that validation shares."""
        shared = self._run.stack == 'mmcv' and not self._run.by_epoch and stage in (BEGIN, END)
        return stage.replace('_train', '') if shared else stage

    def watch(self) -> None:
        """Call this after the hooks' set-up."""
        for path, hook in foreign_hooks(self._run).items():
            own = {name.lstrip('_') for owner in (hook, *type(hook).__mro__)
                   if owner is hook or not is_the_stacks(owner) for name in vars(owner)}
            for stage in (*_ORDER, *_IN_A_STEP) if path not in self._watched else ():
                if own & {stage, stage.replace('_train', '')} and hasattr(hook, stage):
                    self._observer.in_steps += [path] * (stage in _IN_A_STEP)
                    self._run.patches.wrap_method(hook, self._method(stage),
                                                  functools.partial(self._call, path, hook, stage))
            self._watched.add(path)

    def _call(self, path: str, hook: Any, stage: str, method: Callable[..., Any], *args: Any,
              **kwargs: Any) -> Any:
        if self._calling:
            return method(*args, **kwargs)
        if path in self._resting and self._is_in_resumed_epoch(stage):
            return None
        results: list[Any] = [None]
        self._calling = True
        try:
            def call() -> None:
                results[0] = method(*args, **kwargs)

            if stage in _IN_A_STEP:
                self._note_unrepeatable(hook, self._watcher.inside_a_step(path, hook, call))
            elif stage == BEGIN and path in self._begun:
                self._begun.remove(path)
            else:
                self._between_steps(path, hook, stage, call)
        except _FOR_WANT_OF_STATE as error:
            if path not in self._carrier.incomplete or not self._is_in_resumed_epoch(stage):
                raise
            # The stacks resume only between epochs, so a hook may set itself up in a first batch.
            self._resting.add(path)
            self._run.logger.warning(traceback.format_exc().rstrip())
            self._run.not_exact(
                f'{type(hook).__name__} raised {type(error).__name__}, after a resume that could '
                'not bring back all of its state. It is not called again until the next epoch '
                'begins', this_rank_only=True)
        finally:
            self._calling = False
        return results[0]

    def _is_in_resumed_epoch(self, stage: str) -> bool:
        return stage not in (BEGIN, VALIDATED) and self._run.runner.epoch == self._resumed_epoch

    def _note_unrepeatable(self, hook: Any, call: Call | None) -> None:
        if call is not None and GROUPS in call.rebuilt:  # they come back by their parameters' names
            call.rebuilt.remove(GROUPS)
            call.trained = True
        if call is not None and call.rebuilt and not self._forgets(hook):
            self.gaps.append(f'{type(hook).__name__} changed {name_some(call.rebuilt)} in a call '
                             'that a resume does not repeat')

    def _forgets(self, hook: Any) -> bool:
        return bool(self._forget & {name.lower() for name in class_names(hook)})

    def _between_steps(self, path: str, hook: Any, stage: str, method: Callable[[], None]) -> None:
        run, observer = self._run, self._observer
        for name, value in self._saved.get('counts', {}).pop(path, {}).items():
            if (path, name) in self._carrier.restored:  # it must not count this epoch twice
                put_field(hook, name, value)
        fields, outline = self._fields(path, hook), self._outline()
        generators = generator_states(gpu_or_none(run.device))
        with self._files.around(path, hook, self._saved.get('files', {}).pop(path, None)) if (
                stage == BEGIN) else contextlib.nullcontext():
            call = self._watcher.between_steps(path, method)
        if stage == BEGIN:
            observer.renewed[path] = call.slots
            self._counts[path] = {name: value for name, value in fields.items()
                                  if type(value) in (int, float) and (path, name) in call.slots}
        if stage == VALIDATED:  # a replay has no scores to give it
            self._note_unrepeatable(hook, call)
            return
        slots = self._watcher.structure_in(call)
        call.rebuilt += dict.fromkeys(observer.holder(each).label(name) for each, name in slots)
        if not call.rebuilt:
            return
        call.slots = [slot for slot in call.slots if slot not in slots]
        observer.take_as_built(slots)
        self.watch()
        record = {'hook': path, 'stage': stage, 'iter': run.runner.iter, 'epoch': run.runner.epoch,
                  'fields': fields, 'rebuilt': call.rebuilt, 'outline': self._outline(),
                  'generators': None if digest(generators) == digest(generator_states(
                      gpu_or_none(run.device))) else generators}
        record['replaces'] = record['outline'] == outline
        if not self._forgets(hook):
            call.replay = _key(record)
            # A call that only put like for like is made needless by the next of its kind.
            needless = [old for old in self._records if old.get('replaces') and all(
                old[key] == record[key] for key in ('hook', 'stage', 'rebuilt'))]
            for old in observer.calls:
                old.replay = call.replay if old.replay in map(_key, needless) else old.replay
            self._records[:] = [*(old for old in self._records if old not in needless), record]

    def _fields(self, path: str, hook: Any) -> dict[str, Any]:
        """The plain values by which a hook may decide, such as its own count of epochs."""
        observer = self._observer
        if not observer.has(path):
            return {}
        code, fields = observer.code_of(path), observer.holder(path).fields()
        return {name: value for name, value in fields.items()
                if (name in code.reassigned or (path, name) in observer.traces)
                and type(value) in (bool, int, float, str)
                and not observer.launch.holds_one(Found(values=[value]), code, name, True)}

    def _outline(self) -> str:
        run, dataset = self._run, self._run.loader.dataset
        parts = (*nested_datasets(dataset), *transforms(dataset), *run.model.modules(), *run.hooks,
                 *run.schedulers)
        return digest(repr([
            [each.__class__.__name__ for each in parts], list(run.model.state_dict()),
            [len(callbacks_of(each)) for each in run.model.modules()],
            [len(group['params']) for each in run.optimizers for group in each.param_groups]]))

    def state_dict(self) -> dict[str, Any]:
        return {'records': self._records, 'groups': self._added_groups(), 'counts': self._counts,
                'files': self._files.state_dict()}

    def expect_epoch_again(self, saved: dict[str, Any]) -> None:
        self._resumed_epoch = self._run.position.epoch if self._run.by_epoch else None
        self._saved = {key: {path: value for path, value in saved.get(key, {}).items()
                             if path not in self._begun} for key in ('counts', 'files')}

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

    def add_groups(self, saved: dict[str, Any]) -> None:
        parameters, optimizers = dict(self._run.model.named_parameters()), self._run.optimizers
        for number, index, group in saved['groups']:
            if number < len(optimizers) and len(optimizers[number].param_groups) == index and (
                    parameters.keys() >= set(group['params'])):
                optimizers[number].add_param_group(
                    {**group, 'params': [parameters[name] for name in group['params']]})

    def replay(self, saved: dict[str, Any], position: Position) -> list[str]:
        """Every rank enters, and calls what any rank noted: a switch may hold a collective.

        Returns what keeps the run from being exact.
        """
        run, gaps = self._run, []
        own = {_key(record): record for record in saved['records']}
        calls = {key for rank in run.ranks.all_gather(
            [key for key, record in own.items() if record.get('needs_call', True)]) for key in rank}
        order = {path: number for number, path in enumerate(foreign_hooks(run))}
        for key in sorted({*own, *calls} - self.made, key=lambda each: (
                *each[:2], order.get(each[2], len(order)))):
            hook, record = foreign_hooks(run).get(key[2]), own.get(key, {})
            if hook is None or self._forgets(hook):
                continue
            switch = f'the switch that {type(hook).__name__} made in epoch {key[0] + 1}'
            try:
                if key in calls:
                    run.say(f'{type(hook).__name__} is called again, as in epoch {key[0] + 1}, to '
                            f'rebuild {name_some(record.get("rebuilt", ["what it did"]), 4)}.')
                    self._call_again(hook, key, record, position, saved.get('files', {}))
                self._put_back(record.get('values', ()))
            except Exception as error:
                run.logger.warning(traceback.format_exc())
                gaps.append(f'{switch} raised {type(error).__name__} when it was repeated')
                continue
            if key not in self.made and record.get('outline') == self._outline() and not (
                    record['replaces']):
                self._records.append(record)  # the hook has caught up by itself, in its set-up
            elif 'outline' in record and key not in self.made:
                gaps.append(f'{switch} was not repeated')
        self._counts.update(saved['counts'] if self._begun else {})
        return gaps

    @property
    def made(self) -> set[Key]:
        return set(map(_key, self._records))

    def _call_again(self, hook: Any, key: Key, record: dict[str, Any], position: Position,
                    files: dict[str, Any]) -> None:
        run, (epoch, order, path, iteration) = self._run, key
        for name, value in record.get('fields', {}).items():
            put_field(hook, name, value)
        if record.get('generators'):
            restore_generators(record['generators'], gpu_or_none(run.device))
        # The epoch that goes on needs its real files, which `EpochFiles` looks after.
        goes_on = order == _ORDER[BEGIN] and (epoch == position.epoch or not run.by_epoch)
        self._saved = {'files': {path: files[path]}} if goes_on and path in files else {}
        with contextlib.nullcontext() if self._saved else in_scratch_folder(run, hook):
            run.call_as_at(hook, self._method(END if order == _ORDER[END] else BEGIN),
                           Position(iteration, epoch))
        if goes_on:
            self._begun.add(path)

    def _put_back(self, values: Any) -> None:
        """Format 2 has the values that a call left in the data and the settings in its record."""
        for path, name, node in values:
            if self._observer.has(path) and self._observer.holder(path).accepts(name):
                self._observer.holder(path).put(
                    name, Decoder(self._observer.snapshot(path)).decode(node))
                self._observer.note_assigned([(path, name)])
