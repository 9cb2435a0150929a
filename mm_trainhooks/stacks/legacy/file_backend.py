from typing import Any

from ...data.file_backend import FileBackend


class LegacyFileBackend(FileBackend):
    def __init__(self, run: Any) -> None: ...
