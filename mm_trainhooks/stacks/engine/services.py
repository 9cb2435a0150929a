"""MMEngine's implementations of the interfaces that hooks ask for with `run.shared`."""
from __future__ import annotations

from typing import Any, Callable

from ...data.file_backend import FileBackend
from ...logs.scalars import ScalarLog
from ...run.probe import StepProbe
from .file_backend import EngineFileBackend
from .probe import EngineProbe
from .scalars import EngineScalarLog

IMPLEMENTATIONS: dict[type, Callable[[Any], Any]] = {
    FileBackend: EngineFileBackend,
    ScalarLog: EngineScalarLog,
    StepProbe: EngineProbe,
}
