"""Every use of a private attribute of TensorBoard or a tracker, with its reason."""
from __future__ import annotations

import atexit
import os
from pathlib import Path
from typing import Any, Callable, Mapping

from ..base.patching import Patches, patched_names


def event_file(writer: Any) -> str | None:
    """A `SummaryWriter` tells only its folder, which may hold others' files too."""
    return writer.file_writer and writer.file_writer.event_writer._file_name


def after_opening_event_file(writer: Any, then: Callable[[Any, Path], None]) -> None:
    """A closed `SummaryWriter` opens a new file when it is next used, and tells nobody.

    The patch stays for the writer's life, since a script may log more after training.
    """
    def get_file_writer(original: Callable[[], Any]) -> Any:
        was_closed = writer.file_writer is None
        file_writer = original()
        if was_closed and (name := event_file(writer)):
            then(writer, Path(name))
        return file_writer

    if '_get_file_writer' not in patched_names(writer):
        Patches().wrap_method(writer, '_get_file_writer', get_file_writer)


def rename_event_file(writer: Any, path: Path) -> None:
    """Without TensorFlow, a writer opens its file by name for each event."""
    events = writer.file_writer.event_writer
    events.flush()
    os.rename(events._file_name, path)
    events._file_name, events._general_file_writer.filename = str(path), os.fsencode(path)


def keep_mlflow_status_at_exit(mlflow: Any) -> None:
    """MLflow marks the main thread's run as finished at exit, with a call that may hang."""
    fluent = mlflow.tracking.fluent
    atexit.unregister(getattr(fluent, '_safe_end_run', fluent.end_run))


def clearml_opened_in(task: Any, file: str, arguments: Mapping[str, Any]) -> bool:
    """Whether `file` has called `Task.init` first. No public field tells who did."""
    caller = getattr(task, '_calling_filename', None)
    frameworks = arguments.get('auto_connect_frameworks')
    if isinstance(frameworks, Mapping) and not frameworks.get('detect_repository', True):
        return caller is None  # with these arguments, ClearML notes no caller
    return caller == file


def have_clearml_close_as_aborted(task: Any) -> None:
    """Otherwise `close` marks it as completed, and a pipeline would go on to its next step."""
    hook = getattr(task, '_Task__exit_hook', None)
    if hook is not None:
        hook.remote_user_aborted = True
