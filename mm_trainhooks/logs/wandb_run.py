"""One Weights & Biases run for all launches."""
from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, Callable, Mapping

from ..base import files
from .tracker import Tracker

AXIS = 'global_step'
_OTHER_WAYS = ('resume_from', 'fork_from')
_MODES_THAT_TAKE_AN_ID = (None, 'allow', 'must')


def _setting(arguments: Mapping[str, Any], name: str, variable: str) -> Any:
    given = arguments.get(name)
    return (os.environ.get(variable) or None) if given is None else given


class WandbRun(Tracker):
    name = 'W&B'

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
            if current is not None:
                self._discard(current)
            init({**arguments, 'id': known, 'resume': mode or 'allow'})
        elif current is None or own_folder is None:
            again = users_id and not other_way and mode is None and self._run.resumed
            init({**arguments, 'resume': 'allow'} if again else dict(arguments))
        if ours and self._module.run is not None:
            self._ids[self._key] = self._module.run.id

    def _discard(self, stray: Any) -> None:
        """MMEngine opened it for this launch before it built any hook. It holds only the config."""
        folder, path = Path(stray.dir).parent, stray.path
        online = not (stray.offline or stray.disabled)
        stray.finish()
        if folder.name.endswith(stray.id):
            shutil.rmtree(folder, ignore_errors=True)
        if online:
            self.courier.send(lambda: self._module.Api().run(path).delete())

    def plot_by_iteration(self) -> None:
        self.courier.send(lambda: self._module.define_metric('*', step_metric=AXIS))

    def _replaced(self) -> dict[str, Callable[..., Any]]:
        return {'log': self._log}

    def _log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None,
             **more: Any) -> None:
        row = dict(data)
        if step is None and AXIS in row:  # the user has chosen to count in this way
            self.courier.send(lambda: self._module.log(row, commit=commit, **more))
            return
        run = self._run
        true_step = row[AXIS] = step if step is not None else run.position.iter + (
            run.step is not None and run.step.position == run.position)

        def log() -> None:
            # W&B drops a row whose step it has passed. Left open, a step can take a validation.
            if true_step >= self._module.run.step:
                self._module.log(row, step=true_step, commit=False, **more)
            else:
                self._module.log(row, commit=True, **more)

        self.courier.send(log)

    def suspend(self) -> None:
        def mark() -> None:
            if self._module.run is not None:
                self._module.run.mark_preempting()
                self._module.run.finish(exit_code=1)  # 0 would mean finished, even so

        self.courier.send(mark)
