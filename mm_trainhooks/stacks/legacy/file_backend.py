"""The reader behind `mmcv.FileClient`, which has one instance for all who read from disk."""
from __future__ import annotations

from typing import Any

from ...data.file_backend import FileBackend
from .parts import FileClient


class LegacyFileBackend(FileBackend):
    def __init__(self, run: Any) -> None: ...

    def readers(self) -> list[Any]:
        return [FileClient(backend='disk').client]
