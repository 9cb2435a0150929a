from typing import Any

from ...data.file_backend import FileBackend


class EngineFileBackend(FileBackend):
    def __init__(self, run: Any) -> None: ...
