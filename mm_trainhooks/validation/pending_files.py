"""The files of a validation whose scores are pending: its predictions, and the scored weights."""
from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any, Callable

from ..checkpoints import objects, reading, store
from ..checkpoints.reading import UntrustedCheckpointError
from ..checkpoints.store import Owner
from ..run.protocol import Run
from ..run.state import Checkpoint

FOLDER = '.pending_validation'
FORMAT = 1
_PREDICTIONS = 'predictions.pth'


def folder_of(work_dir: Path, validation_id: str) -> Path:
    return work_dir / FOLDER / validation_id


def remove_all_but(work_dir: Path, validation_id: str | None) -> None:
    with contextlib.suppress(OSError):
        for folder in (work_dir / FOLDER).iterdir():
            if folder.name != validation_id:
                shutil.rmtree(folder, ignore_errors=True)
        (work_dir / FOLDER).rmdir()


def write_predictions(folder: Path, predictions: list[tuple[str, Any]],
                      generators: dict[str, Any]) -> None:
    """`predictions` has the name of each metric. They are stored in a form that holds no code."""
    store.write({'format': FORMAT, 'content': objects.pack((predictions, generators))},
                folder / _PREDICTIONS)


def read_predictions(folder: Path) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    stored = reading.read(folder / _PREDICTIONS, {})
    if stored.get('format') != FORMAT:
        raise ValueError(f'{_PREDICTIONS} has format {stored.get("format")}, not {FORMAT}')
    return objects.unpack(stored['content'])


def save_edited(run: Run, source: Path, target: Path, edit: Callable[[Checkpoint], None]) -> None:
    """Writes a checkpoint again, with what the stack has noted about the best score since."""
    if not source.is_file():
        if not target.is_file():  # if it is, the scores have come a second time, after a resume
            run.warn(f'{target} is not saved, because the weights that were scored are gone.')
        return
    owner = run.find(Owner)
    if owner is not None:
        owner.make_room(target)
    try:
        checkpoint = run.read_checkpoint(str(source), False)
    except UntrustedCheckpointError:  # a hook has put some object into it
        if source != target:
            store.duplicate(source, target)
        return
    edit(checkpoint)
    store.write(checkpoint, target)
