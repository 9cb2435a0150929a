"""One Weights & Biases run for all launches."""
from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path
from typing import Any, Callable, Mapping

from ..base import files
from . import wandb_files
from .sent_rows import IsHeld, SentRow
from .tracker import Client, Tracker

AXIS = 'global_step'
_HIGHEST = '_highest_global_step'  # in a row that goes back, so that the summary still tells
_OTHER_WAYS = ('resume_from', 'fork_from')
_MODES_THAT_TAKE_AN_ID = (None, 'allow', 'must')


def _setting(arguments: Mapping[str, Any], name: str, variable: str) -> Any:
    given = arguments.get(name)
    return (os.environ.get(variable) or None) if given is None else given


def _update_config(update: Callable[..., None], values: Any, allow_val_change: Any = None) -> None:
    update(values, allow_val_change=True if allow_val_change is None else allow_val_change)


class WandbRun(Tracker):
    name = 'W&B'
    sets_steps = True  # whether W&B's own step follows the iteration
    _is_new = _row_is_open = False
    _highest = -1

    def open(self, arguments: Mapping[str, Any], init: Callable[[dict[str, Any]], None],
             own_folder: str | None = None) -> None:
        """`init` has the stack call `wandb.init` with the user's `arguments` as we amend them.

        A run that is already open is the user's, unless its files are in the stack's `own_folder`.
        """
        mode = _setting(arguments, 'resume', 'WANDB_RESUME')
        users_id = _setting(arguments, 'id', 'WANDB_RUN_ID')
        current, known = self._module.run, self._ids.get(self._key)
        other_way = mode not in _MODES_THAT_TAKE_AN_ID or any(map(arguments.get, _OTHER_WAYS))
        ours = not (users_id or other_way) and (current is None or current.id == known or (
            own_folder is not None and files.is_inside(current.dir, own_folder)
            and not current.resumed))
        if ours and known and (current is None or current.id != known):
            def join() -> None:
                if current is not None:
                    self._discard(current)
                init({**arguments, 'id': known, 'resume': mode or 'allow'})

            if not self.attempt(join):  # as for a deleted run, whose id cannot be used again
                init(dict(arguments))
        elif current is None or own_folder is None:
            again = users_id and not other_way and mode is None and self._run.resumed
            init({**arguments, 'resume': 'allow'} if again else dict(arguments))
        run = self._module.run
        if run is None:
            return
        # In these two modes W&B numbers the rows by itself.
        self.sets_steps &= not (getattr(run.settings, 'mode', None) == 'shared'
                                or self._module.patched['tensorboard'])
        if ours:
            self._is_ours, self._is_new, self._ids[self._key] = True, run.id != known, run.id

    def allowing_edits(self) -> Client:
        """The module, for a hook that updates a resumed run's config, as MMDetWandbHook does."""
        def init(*args: Any, **kwargs: Any) -> Any:
            run = self._module.init(*args, **kwargs)
            self.patches.set(run.config, 'update',
                             functools.partial(_update_config, run.config.update))
            return run

        return Client(self._module, {'init': init})

    def _discard(self, stray: Any) -> None:
        """MMEngine opened it for this launch before it built any hook. It holds only the config."""
        folder, path = Path(stray.dir).parent, stray.path
        online = not (stray.offline or stray.disabled)
        stray.finish()
        if folder.name.endswith(stray.id):
            shutil.rmtree(folder, ignore_errors=True)
        if online:
            self.sender.send(lambda: self._module.Api().run(path).delete())

    def plot_by_iteration(self) -> None:
        self.sender.send(lambda: self._module.define_metric('*', step_metric=AXIS))

    def _replaced(self) -> dict[str, Callable[..., Any]]:
        return {'log': self._log}

    def _log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None,
             **more: Any) -> None:
        row, run = dict(data), self._run
        own_count = step is None and AXIS in row  # the user has chosen to count in this way
        late = getattr(run, 'late_position', None)  # of a score that was computed in the background
        if step is None:
            step = row[AXIS] if own_count else late.iter if late else run.position.iter + (
                run.step is not None and run.step.position == run.position)

        def log() -> None:
            if self._is_repeat(row, step):
                return
            if own_count:
                self._append(row, step, commit=commit, **more)
            else:
                self._write(row, step, **more)

        self.sender.send(log)

    def _write(self, values: Mapping[str, Any], step: int, **more: Any) -> None:
        # W&B drops a row whose step it has passed. Left open, a step can take a validation.
        if self.sets_steps and step >= self._next_step():
            self._module.log(self._placed(values, step), step=step, commit=False, **more)
            self._row_is_open = True
        else:
            self._append(values, step, commit=True, **more)

    def _next_step(self) -> int:
        run = self._module.run
        # In W&B 0.32, `run.step` of a resumed run is 0 until something has been logged.
        return run.step or run.summary.get('_step', -1) + 1

    def _append(self, values: Mapping[str, Any], step: int, **more: Any) -> None:
        """Logs it as a row of its own, under W&B's next step."""
        if self._row_is_open:
            self._module.log({}, commit=True)
            self._row_is_open = False
        self._module.log(self._placed(values, step), **more)

    def _placed(self, values: Mapping[str, Any], step: int) -> dict[str, Any]:
        self._highest = max(self._highest, step)
        return {**values, AXIS: step, **({_HIGHEST: self._highest} if step < self._highest else {})}

    def _step_of(self, row: SentRow) -> int:
        return row.iteration

    def _look(self) -> IsHeld | None:
        run = self._module.run
        if run is None or run.disabled:
            return None
        latest = run.summary
        if run.offline and not latest.get(AXIS):
            paths = wandb_files.earlier_files(run)
            if not paths and not self._is_new:
                return None
            latest = next(filter(None, map(wandb_files.latest_values, paths)), {})
        elif not self._is_ours and (not run.resumed or (
                latest.get(AXIS) is None and latest.get('_step') is not None)):
            return None  # the user's run is new, or has rows whose iterations are not known
        elif self.sets_steps and latest.get('_step') == latest.get(AXIS):
            self._highest = self._next_step() - 1  # the summary may lag behind the rows
        steps = (latest.get(AXIS), latest.get(_HIGHEST), self._highest)
        reached = self._highest = int(max(step for step in steps if isinstance(step, (int, float))))
        return lambda row: row.iteration <= reached and (row.is_training or row.matches(latest.get))

    def suspend(self) -> None:
        def mark() -> None:
            if self._module.run is not None:
                self._module.run.mark_preempting()
                self._module.run.finish(exit_code=1)  # 0 would mean finished, even so

        self.sender.send(mark)
