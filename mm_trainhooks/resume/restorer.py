"""Puts a chosen checkpoint back into a run."""
from __future__ import annotations

import logging
from typing import Any

import torch

from ..checkpoints import config_diff, rank_state
from ..checkpoints.format import Stamp
from ..checkpoints.weights import Mismatch, buffer_slots
from ..run import ResumeError
from ..run.events import Position
from ..run.protocol import Run
from ..run.state import Checkpoint
from .collector import CURSOR, Collector
from .geometry import Geometry, carry_over

# These differ from launch to launch, and say nothing about the experiment.
_LAUNCH_KEYS = ('resume', 'load_from', 'resume_from', 'auto_resume', 'launcher', 'work_dir',
                'seed', 'gpu_ids')
_MOST_CHANGES_SHOWN = 40


class Restorer:
    """Every rank builds one and calls the same methods."""

    def __init__(self, run: Run, collector: Collector, checkpoint: Checkpoint, path: str) -> None:
        self._run = run
        self._collector = collector
        self._checkpoint = checkpoint
        self._path = path
        self.stamp = Stamp.of(checkpoint['meta'], path)
        self._stored = rank_state.StoredRanks(self.stamp.ranks if self.stamp else [], path)
        self._parts = self._stored.parts(run.ranks.rank)
        self._changed_keys: list[str] = []
        self.inexact: list[str] = []
        self.new_schedule = False
        self.renumbered = False

    def check_fit(self) -> None:
        """Raises if the file belongs to another model or optimizer."""
        self._check_model()
        self._changed_keys = self._report_config_changes()
        self._check_optimizers(self._changed_keys)

    def place_data(self, unstamped: list[str]) -> None:
        run, line = self._run, self._collector.line
        run.position = self._place_cursor()
        if self.renumbered:
            line.renumbered += 1
            line.ignored = unstamped
        pending = self.stamp.validation_pending if self.stamp else None
        run.validation_pending = (run.state.validation_owed(self._checkpoint, run.position)
                                  if pending is None else pending)

    def load(self) -> None:
        run = self._run
        rank_state.fit_buffers(run.model, self._checkpoint['state_dict'])
        for parameter in run.model.parameters():
            parameter.grad = None  # of an earlier call of train() that failed
        old_rates, rates = self.stamp and self.stamp.base_rates, self._collector.base_rates
        rescheduled = self.renumbered or old_rates not in (None, rates) or any(
            f'{key}.'.replace('[', '.').startswith(f'{prefix}.')
            for key in self._changed_keys for prefix in run.state.schedule_keys)
        self.new_schedule = run.state.restore(self._checkpoint, self._path, run.position,
                                              rescheduled)
        self.restore_parts()
        self._note_gaps()

    def restore_parts(self) -> None:
        for name, owner in self._collector.owners().items():
            if name in self._parts:
                owner.load_state_dict(rank_state.value_of(self._parts[name]))
        with torch.no_grad():
            rank_state.load_module_parts(self._run.state.modules(), self._parts)

    def restore_again(self) -> None:
        self._run.state.restore_again(self._checkpoint, optimizer=not self.new_schedule)
        self.restore_parts()

    @property
    def saved_lr(self) -> float | None:
        return next((group.get('lr') for group in self._saved_groups()), None)

    def _saved_groups(self) -> list[dict[str, Any]]:
        state = self._checkpoint.get('optimizer') or {}
        return [group for each in ([state] if 'param_groups' in state else state.values())
                for group in each.get('param_groups', ())]

    def _check_optimizers(self, changed_keys: list[str]) -> None:
        old = sorted(len(group['params']) for group in self._saved_groups())
        new = sorted(len(group['params']) for optimizer in self._run.optimizers
                     for group in optimizer.param_groups)
        if any(key.endswith('optimizer.type') for key in changed_keys):
            problem = 'an optimizer of another type'
        elif old != new:
            problem = (f'an optimizer with {sum(old)} parameters in {len(old)} groups, and this '
                       f'one has {sum(new)} in {len(new)}')
        else:
            return
        raise ResumeError(f'{self._path} holds the state of {problem}. Undo the change, or use '
                          'another work dir with load_from.')

    def _check_model(self) -> None:
        run = self._run
        mismatch = Mismatch.between(run.model, self._checkpoint['state_dict'],
                                    free=buffer_slots(run.model))
        if mismatch:
            raise ResumeError(f'{self._path} belongs to another model: {mismatch}. Use another '
                              'work dir, with load_from if you want the weights that fit.')
        if self.stamp and self.stamp.by_epoch != run.by_epoch:
            was, now = ('iterations', 'epochs') if run.by_epoch else ('epochs', 'iterations')
            raise ResumeError(f'{self._path} is from a run that counted {was}, and this one '
                              f'counts {now}. Use another work dir, with load_from.')

    def _report_config_changes(self) -> list[str]:
        run = self._run
        old_text = self._checkpoint['meta'].get(run.state.config_key) or ''
        changes = {key: change
                   for key, change in config_diff.changes(old_text, run.config_text).items()
                   if key not in _LAUNCH_KEYS}
        if changes:
            lines = [f'  {key}: {old} -> {new}' for key, (old, new) in changes.items()]
            if len(lines) > _MOST_CHANGES_SHOWN:
                lines[_MOST_CHANGES_SHOWN:] = [f'  and {len(lines) - _MOST_CHANGES_SHOWN} more']
            run.say('\n'.join(['The config has changed since the checkpoint:', *lines]),
                    logging.WARNING)
        return list(changes)

    def _place_cursor(self) -> Position:
        run, cursor, new = self._run, self._collector.cursor, self._collector.geometry
        if self.stamp:
            position, old = self.stamp.position, Geometry(**self.stamp.geometry)
            cursor.load_state_dict(rank_state.value_of(self._parts[CURSOR]))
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

        changes = new.changes_since(old)
        whole = len(self._stored) == old.world_size
        if not changes:
            if cursor.redealt is not None and not whole:
                raise ResumeError(f'{self._path} lacks the samples left to each rank in this '
                                  'epoch. Resume from an iter_*_inneriter_*.pth file.')
            return position
        self.inexact.append(changes)
        carry_over(cursor, old, new, [
            rank_state.value_of(self._stored.parts(rank)[CURSOR])
            for rank in range(len(self._stored) if whole and cursor.delivered else 0)])
        if not run.by_epoch:
            return position
        assert new.pass_length is not None
        moved = Position(position.epoch * new.pass_length + cursor.delivered, position.epoch,
                         cursor.delivered)
        self.renumbered = old.pass_length != new.pass_length or moved != position
        if self.renumbered:
            run.warn(f'With {changes}, {position} becomes {moved}; this epoch goes on through '
                     'the samples that it has not seen.')
        return moved

    def _note_gaps(self) -> None:
        stamp = self.stamp or Stamp()
        if not stamp.exact:
            self.inexact.append('the checkpoint was written without exact seeding')
        if stamp.gradients_pending:
            self.inexact.append('the checkpoint was written halfway through an accumulation')
        if stamp.writer == 'stock' and self._run.ranks.size > 1:
            self.inexact.append("a stock checkpoint holds only rank 0's buffers and hook state")
