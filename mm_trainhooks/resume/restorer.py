"""Puts a chosen checkpoint back into a run."""
from __future__ import annotations

import logging
import re
from typing import Any

import torch

from ..base.contents import has_values
from ..base.devices import gpu_name
from ..base.text import name_some
from ..checkpoints import config_diff, format, live, rank_state
from ..checkpoints.format import ResumeMeta
from ..checkpoints.late_keys import plain_key
from ..checkpoints.plain import to_device
from ..checkpoints.weights import (
    Mismatch,
    buffer_slots,
    optimizer_states,
    with_keys_of,
)
from ..data import sample_order
from ..run import ResumeError
from ..run.events import Position
from ..run.protocol import Run
from ..run.state import Checkpoint
from . import self_check
from .collector import CURSOR, LATE_KEYS, STOCK_KEYS, SWITCHES, Collector
from .geometry import Geometry, carry_over
from .observed.carrier import INDEX
from .observed.edits import Edits
from .settings import Settings

_INPUTS = re.compile(r'model|train_dataloader|data\.')
_WHOLE_OR_TEXT = re.compile(r'(?!-?\d*\.\d|-?\d+e-|True|False)')
_MOST_CHANGES_SHOWN = 40
# A validation can change what the next step does, by a temporal memory or a plateau scheduler.
_VALIDATION_SCHEDULE = re.compile(r'^(val_cfg|evaluation|workflow)|\.val_(interval|begin)$')


class Restorer:
    """Every rank builds one and calls the same methods."""

    def __init__(self, run: Run, collector: Collector, checkpoint: Checkpoint, path: str) -> None:
        self._run = run
        self._collector = collector
        self._checkpoint = checkpoint
        self._path = path
        self.stamp = ResumeMeta.of(checkpoint['meta'], path)
        self._stored = rank_state.StoredRanks(self.stamp.ranks if self.stamp else [], path)
        self._parts = self._stored.parts(run.ranks.rank)
        observed = rank_state.StoredRanks(checkpoint.pop(format.KEY, []), path)
        self._parts.update(observed.parts(run.ranks.rank))
        old_text = checkpoint['meta'].get(run.state.config_key) or ''
        self._changes = config_diff.changes(old_text, run.config_text)
        self._report_config_changes()
        self.edits = config_diff.edits(old_text, run.config_text)
        self.same_config = not self.edits
        self.switches = self._part(SWITCHES)  # None in a file that notes none
        self.is_after_a_switch = bool(self.switches and (
            self.switches['records'] or self.switches['groups'] or any(
                name.startswith(f'{INDEX}:data') for name in self._parts)))
        seed = self.stamp.seed if self.stamp else checkpoint['meta'].get('seed')
        self._new_seed = seed is not None and int(seed) != collector.cursor.seeds.seed
        self._has_late_keys = False
        self.inexact: list[str] = []
        self.new_schedule = False
        self.renumbered = False

    def _part(self, name: str) -> Any:
        return rank_state.value_of(self._parts[name], self._run.device) if (
            name in self._parts) else None

    def load_progress(self) -> None:
        """Counters and logs alone."""
        assert self.stamp is not None
        self._check_loop()
        self._run.position = self.stamp.position
        self._run.validation_pending = bool(self.stamp.validation_pending)
        self._move_to_devices()
        self._run.state.restore_progress(self._checkpoint, self._run.position)

    def load_what_fits(self) -> None:
        """Serves hooks that read the weights before the whole file can be loaded."""
        model = self._run.model
        saved = with_keys_of(model, self._run.state.live_weights(self._checkpoint))
        with torch.no_grad():
            for key, own in model.state_dict().items():
                if torch.is_tensor(own) and has_values(own) and own.shape == getattr(
                        saved.get(key), 'shape', None):
                    own.copy_(saved[key])

    def replay_switches(self) -> None:
        """Make the run what the file was saved from, as far as loading it depends on that."""
        switches = self._collector.switches
        missed = switches.replay(self.switches, self._run.position)
        self.inexact += missed if self.same_config else []
        self._restore_attributes()
        switches.add_groups(self.switches)

    def load(self, unstamped: list[str]) -> None:
        self._check_fit()
        self._place_data(unstamped)
        self._load_through_the_stack()

    def _check_fit(self) -> None:
        """Raises if the file belongs to another model or optimizer."""
        checkpoint = self._checkpoint
        checkpoint['state_dict'] = with_keys_of(self._run.model, checkpoint['state_dict'])
        other = self._other_optimizer()
        self._check_model(same_optimizer=not other)
        self._check_loop()
        if other:
            raise ResumeError(f'{self._path} holds the state of {other}. Undo the change, or use '
                              'another work dir with load_from.')

    def _place_data(self, unstamped: list[str]) -> None:
        run, line = self._run, self._collector.line
        run.position = self._place_cursor()
        if self.renumbered:
            line.renumbered += 1
            line.ignored = unstamped
            # The stacks' estimate of the time left divides by the iterations since this one.
            for hook in run.hooks:
                if {'start_iter', 'time_sec_tot'} <= vars(hook).keys():
                    hook.start_iter = run.position.iter
        pending = self.stamp.validation_pending if self.stamp else None
        if pending is None:
            pending = run.state.validation_owed(self._checkpoint, run.position)
        elif pending and (self._changes or not run.config_text):
            pending = run.state.validation_due(run.position)
        run.validation_pending = pending

    def _load_through_the_stack(self) -> None:
        run = self._run
        self._move_to_devices()
        rank_state.fit_buffers(run.model, self._checkpoint['state_dict'])
        for parameter in run.model.parameters():
            parameter.grad = None  # of an earlier call of train() that failed
        self.new_schedule = run.state.restore(self._checkpoint, self._path, run.position,
                                              self._is_rescheduled())
        self._restore_parts()
        self._note_gaps()

    def _is_rescheduled(self) -> bool:
        old_rates, rates = self.stamp and self.stamp.base_rates, self._collector.base_rates
        return self.renumbered or old_rates not in (None, rates) or any(
            f'{key}.'.replace('[', '.').startswith(f'{prefix}.')
            for key in self._changes for prefix in self._run.state.schedule_keys)

    def _restore_attributes(self) -> None:
        run, collector, stamp = self._run, self._collector, self.stamp or ResumeMeta()
        old, new = Geometry(**stamp.geometry), collector.geometry
        inputs = [key for key in self.edits if _INPUTS.match(key)]
        regrouped = old[:2] != new[:2] and old.world_size is not None
        length = (stamp.max_iters, stamp.max_epochs) != (run.max_iters, run.max_epochs)
        self.inexact += collector.carrier.restore(self._part, Edits(
            config=not self.same_config, inputs=bool(inputs) or regrouped, length=length,
            schedule=length or regrouped or self._is_rescheduled(),
            seed=stamp.launch_seed != collector.launch_seed,
            # A shape does not follow from a fraction or a flag.
            sizes=any(all(map(_WHOLE_OR_TEXT.match, self.edits[key])) for key in inputs),
            old_batch_size=(old.batch_size or 0) if regrouped else None), collector.switches.made)

    def _move_to_devices(self) -> None:
        """What hooks added to the file goes back to where it was, for `after_load_checkpoint`."""
        places = self.stamp.on_device if self.stamp else None
        for key, value in self._checkpoint.items() if self._run.device.type != 'cpu' else ():
            if key not in STOCK_KEYS:
                self._checkpoint[key] = to_device(value, self._run.device,
                                                  None if places is None else places.get(key, ()))

    def _restore_parts(self) -> None:
        for name, owner in self._collector.owners().items():
            if name in self._parts:
                owner.load_state_dict(live.filled(self._part(name), owner.state_dict))
        with torch.no_grad():
            rank_state.load_module_parts(self._run.state.modules(), self._parts)

    def undo_hooks(self, reload_optimizer: bool = False) -> None:
        """Bring all that is saved back to the file's state, and raise if that fails."""
        run = self._run
        if self._has_late_keys:
            self._fit_late_keys()
        differences = self._differences()
        if (differences or reload_optimizer) and not self.new_schedule:
            run.state.restore_optimizers(self._checkpoint)
        if differences:
            run.state.restore_weights(self._checkpoint)
            differences = self._differences()
            if differences:
                raise ResumeError(
                    f'{self._path} did not load: {name_some(differences)} still differ from the '
                    'file. Look for a `resume`, `load_state_dict` or `_load_from_state_dict` of '
                    "the project's own that leaves them out or changes them.")
        self._restore_attributes()
        self._restore_parts()

    def _differences(self) -> list[str]:
        run = self._run
        own = {name[len('model:'):] for name in self._parts if name.startswith('model:')}
        own.update(self._mismatch().misshapen if self._has_late_keys else ())
        return [*self_check.differing_weights(run.model, self._checkpoint['state_dict'], own),
                *self_check.differing_optimizers(run.optimizers,
                                                 optimizer_states(self._checkpoint))]

    @property
    def saved_lr(self) -> float | None:
        return next((group.get('lr') for group in self._saved_groups()), None)

    def _saved_groups(self) -> list[dict[str, Any]]:
        return [group for each in optimizer_states(self._checkpoint)
                for group in each.get('param_groups', ())]

    def _other_optimizer(self) -> str | None:
        old = sorted(len(group['params']) for group in self._saved_groups())
        new = sorted(len(group['params']) for optimizer in self._run.optimizers
                     for group in optimizer.param_groups)
        if any(key.endswith('optimizer.type') for key in self._changes):
            return 'an optimizer of another type'
        return None if old == new else (
            f'an optimizer with {sum(old)} parameters in {len(old)} groups, and this one has '
            f'{sum(new)} in {len(new)}')

    def _mismatch(self) -> Mismatch:
        model = self._run.model
        return Mismatch.between(model, self._checkpoint['state_dict'], free={
            *buffer_slots(model),
            *(key for key in model.state_dict() if key.endswith('_extra_state'))})

    def _check_model(self, same_optimizer: bool) -> None:
        """Keys that the run itself has changed since it built the model may yet come to fit."""
        mismatch, note = self._mismatch(), self._part(LATE_KEYS)
        if note is not None:
            late = self._collector.late_keys.built_alike(note)
        else:  # a trained layer that the config has lost would show in the optimizer
            late = set(map(plain_key, mismatch.unexpected if same_optimizer else ()))
        self._has_late_keys = bool(mismatch)
        self._refuse(mismatch.without(lambda key: plain_key(key) in late))

    def _refuse(self, mismatch: Mismatch) -> None:
        if mismatch:
            raise ResumeError(f'{self._path} belongs to another model: {mismatch}. Use another '
                              'work dir, with load_from if you want the weights that fit.')

    def _fit_late_keys(self) -> None:
        model, weights = self._run.model, self._checkpoint['state_dict']
        if not self.same_config:
            self._refuse(Mismatch([], [], self._mismatch().misshapen))
        rank_state.fit_buffers(model, weights)
        for parameter in model.parameters():
            parameter.grad = None  # the zeros go by number, and the numbers may have moved

    def weights_left_out(self) -> list[str]:
        """Call this once every hook has had its chance to make them."""
        mismatch = self._has_late_keys and self._mismatch()
        return [f'the resume has not brought back all weights that the run made or removed after '
                f'building the model ({mismatch})'] if mismatch else []

    def _check_loop(self) -> None:
        run = self._run
        if self.stamp and self.stamp.by_epoch != run.by_epoch:
            was, now = ('iterations', 'epochs') if run.by_epoch else ('epochs', 'iterations')
            raise ResumeError(f'{self._path} is from a run that counted {was}, and this one '
                              f'counts {now}. Use another work dir, with load_from.')

    def _report_config_changes(self) -> None:
        run, changes = self._run, self._changes
        if changes:
            lines = [f'  {key}: {old} -> {new}' for key, (old, new) in changes.items()]
            if len(lines) > _MOST_CHANGES_SHOWN:
                lines[_MOST_CHANGES_SHOWN:] = [f'  and {len(lines) - _MOST_CHANGES_SHOWN} more']
            run.say('\n'.join(['The config has changed since the checkpoint:', *lines]),
                    logging.WARNING)

    def _place_cursor(self) -> Position:
        run, cursor, new = self._run, self._collector.cursor, self._collector.geometry
        cursor.loader = run.loader  # a switch may have replaced it
        if self.stamp:
            position, old = self.stamp.position, Geometry(**self.stamp.geometry)
            state = rank_state.value_of(self._parts[CURSOR])
            if (new.changes_since(old) or self._new_seed) and state['delivered']:
                state['samplers'] = []  # they hold a place in an order that is no more
            if self._new_seed:
                state['sampler_seeds'] = []
            cursor.load_state_dict(state)
        else:
            position, pass_length = run.state.stock_position(self._checkpoint)
            old = Geometry(pass_length=pass_length)
            if run.by_epoch:
                cursor.start_pass(position.epoch)
                cursor.delivered = position.inner_iter
        if self.stamp or run.by_epoch:
            cursor.replay_earlier_passes(run.tells_sampler_the_epoch)
        else:
            cursor.seek(position.iter)

        changes = new.changes_since(old) or 'a new seed' * bool(self._new_seed and cursor.delivered)
        whole = len(self._stored) == old.world_size
        if not changes:
            if cursor.redealt is not None and not whole:
                raise ResumeError(f'{self._path} lacks the samples left to each rank in this '
                                  'epoch. Resume from an iter_*_inneriter_*.pth file.')
            return position
        exactly = carry_over(cursor, old, new, [
            rank_state.value_of(self._stored.parts(rank)[CURSOR])
            for rank in range(len(self._stored) if whole and cursor.delivered else 0)])
        self.inexact.append(changes if exactly else (
            f'{changes}, so this pass goes on at the same share of its length, and samples may '
            'repeat or be missed'))
        if not run.by_epoch:
            return position
        assert new.pass_length is not None
        cursor.delivered = min(cursor.delivered, new.pass_length)
        moved = Position(position.epoch * new.pass_length + cursor.delivered, position.epoch,
                         cursor.delivered)
        self.renumbered = old.pass_length != new.pass_length or moved != position
        if self.renumbered:
            run.warn(f'With {changes}, {position} becomes {moved}' + (
                '; this epoch goes on through the samples that it has not seen.' if exactly
                else '.'))
        return moved

    def check_sample_order(self) -> None:
        stamp, collector = self.stamp or ResumeMeta(), self._collector
        tables = sample_order.reordered(stamp.sample_order, collector.sample_order)
        if tables and Geometry(**stamp.geometry).dataset_length == (
                collector.geometry.dataset_length):
            effect = (', so some samples will repeat in this epoch and others will be missed'
                      if collector.cursor.delivered else '')
            self._run.not_exact(
                f'{name_some(tables, 3)} now has its samples in another order, or has other '
                f'samples{effect}. If that list comes from a set or from a listing of files, '
                'sort it')

    def begin_resume_check(self) -> None:
        stamp = self.stamp or ResumeMeta()
        self._collector.check.expect(stamp.launch, self._why_not_comparable(stamp),
                                     same_gpu=stamp.gpu == gpu_name(self._run.device))

    def _why_not_comparable(self, stamp: ResumeMeta) -> str | None:
        """Why the next steps are not meant to be those that followed the save."""
        run = self._run
        edits = [*self.edits, *filter(_VALIDATION_SCHEDULE.search, self._changes)]
        geometry = self._collector.geometry.changes_since(Geometry(**stamp.geometry))
        rescheduled = self._is_rescheduled() or stamp.max_iters != run.max_iters
        return next((reason for applies, reason in (
            (not run.shared(Settings).exact, 'AutoResumeHook has exact=False'),
            (not stamp.exact, 'the checkpoint was written without exact seeding'),
            (geometry, f'this has changed: {geometry}'),
            (edits, f'the config was edited: {name_some(dict.fromkeys(edits), 3)}'),
            (self._new_seed, 'the seed has changed'),
            (rescheduled, 'the schedule has changed')) if applies), None)

    def _note_gaps(self) -> None:
        stamp = self.stamp or ResumeMeta()
        if not stamp.exact:
            self.inexact.append('the checkpoint was written without exact seeding')
        if stamp.observed and INDEX not in self._parts:
            self.inexact.append('this file lacks what training changed in attributes')
        gpu = gpu_name(self._run.device)
        if stamp.gpu not in (None, gpu) and self._run.ranks.is_main:
            self.inexact.append(f'the run has moved from {stamp.gpu} to {gpu or "the CPU"}')
        if stamp.gradients_pending:
            self.inexact.append('the checkpoint was written halfway through an accumulation')
        if stamp.writer == 'stock' and self._run.ranks.size > 1:
            self.inexact.append("a stock checkpoint holds only rank 0's buffers and hook state")
