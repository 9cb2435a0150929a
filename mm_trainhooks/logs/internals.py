"""Every use of a private attribute of TensorBoard or a tracker, with its reason."""
from __future__ import annotations

import atexit
from typing import Any


def event_file(writer: Any) -> str | None:
    """A `SummaryWriter` tells only its folder, which may hold others' files too."""
    return writer.file_writer and writer.file_writer.event_writer._file_name


def keep_mlflow_status_at_exit(mlflow: Any) -> None:
    """MLflow marks the main thread's run as finished at exit, with a call that may hang."""
    fluent = mlflow.tracking.fluent
    atexit.unregister(getattr(fluent, '_safe_end_run', fluent.end_run))
