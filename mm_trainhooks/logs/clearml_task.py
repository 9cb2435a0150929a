"""One ClearML task for all launches. ClearML sends in the background by itself."""
from __future__ import annotations

from typing import Any, Callable, Mapping

from ..data.seeding import generators_kept
from . import internals
from .sent_rows import IsHeld
from .tracker import Tracker

_ARTIFACT = 'mm_trainhooks'


class ClearmlTask(Tracker):
    name = 'ClearML'
    extra_seconds = 10  # `close` waits twice for a process that wakes every 5 s

    def open(self, arguments: Mapping[str, Any], init: Callable[[dict[str, Any]], None],
             own_caller: str | None = None) -> None:
        """`init` has the stack call `Task.init` with the user's `arguments` as we amend them.

        A task that is already open is the user's, unless the file `own_caller` has opened it.
        """
        tasks, known = self._module.Task, self._ids.get(self._key)
        current = tasks.current_task()
        chosen = (arguments.get('continue_last_task', False) is not False
                  or isinstance(arguments.get('reuse_last_task_id'), str))
        self._is_ours = tasks.running_locally() and not (chosen or tasks.is_offline()) and (
            current is None or current.id == known or (
                own_caller is not None and internals.clearml_opened_in(current, own_caller,
                                                                       arguments)))

        def join() -> None:
            # With 0, ClearML adds no offset to the steps, which are the true ones already.
            amended = {**arguments, 'reuse_last_task_id': known, 'continue_last_task': 0}
            if current is None:
                init(amended)
            else:
                current.close()
                with generators_kept():  # ClearML seeds them, and has done so once already
                    init(amended)
            if tasks.current_task().id != known:  # ClearML has made a new one, with no error
                self._say_not_joined('It may have been deleted.')

        elsewhere = self._is_ours and known and (current is None or current.id != known)
        if not (elsewhere and self.attempt(join)):
            init(dict(arguments))
        self._task = task = tasks.current_task()
        if not self._is_ours or task is None:  # without credentials, there may be no task
            self._is_ours = False
            return
        self._ids[self._key], self._reached = task.id, task.get_last_iteration() or -1
        if _ARTIFACT not in task.artifacts:
            # By default, the next `Task.init` of this name empties a task that has no artifact.
            # MMEngine makes that call before it builds any hook.
            self.sender.send(lambda: task.upload_artifact(
                _ARTIFACT, {'work_dir': str(self._run.work_dir)}))
        if current is not None and current.id != task.id:
            self.sender.send(current.delete)

    def _look(self) -> IsHeld | None:
        # ClearML keeps one value for each step, so a row that is sent twice does no harm.
        # A score may come late, so only a training row after it shows that it has arrived.
        return (lambda row: row.is_training and row.iteration <= self._reached
                ) if self._is_ours else None

    def _write(self, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items():
            self._task.get_logger().report_scalar(name, name, value, step)

    def suspend(self) -> None:
        """Closes the task without the stack, which would begin to upload every checkpoint."""
        if self._task is not None:
            internals.have_clearml_close_as_aborted(self._task)
            self.sender.send(self._task.close)
