"""MMEngine's implementations of the interfaces that hooks ask for with `run.shared`."""
from __future__ import annotations

from typing import Any, Callable

from ...data.file_backend import FileBackend
from ...diagnosis.probe import StepProbe
from ...diagnosis.scalars import ScalarLog
from .file_backend import EngineFileBackend
from .probe import EngineProbe
from .scalars import EngineScalarLog

IMPLEMENTATIONS: dict[type, Callable[[Any], Any]] = {
    FileBackend: EngineFileBackend,
    ScalarLog: EngineScalarLog,
    StepProbe: EngineProbe,
}
