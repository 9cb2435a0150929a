"""The readers behind `mmengine.fileio.get`, which keeps one for each way of asking."""
from __future__ import annotations

from typing import Any

from mmengine import fileio

from ...data.file_backend import FileBackend
from ...data.pipelines import transforms


class EngineFileBackend(FileBackend):
    def __init__(self, run: Any) -> None:
        # FileClient warns that it is deprecated, so it is built only for those who use it.
        self._client_used = any(
            getattr(transform, 'file_client_args', None) in ({}, {'backend': 'disk'})
            for loader in (run.loader, *run.val_loaders)
            for transform in transforms(getattr(loader, 'dataset', None)))

    def readers(self) -> list[Any]:
        readers = [fileio.get_file_backend('', backend_args=arguments, enable_singleton=True)
                   for arguments in (None, {'backend': 'local'})]
        return [*readers, fileio.FileClient().client] if self._client_used else readers
