"""What the two stacks have alike, though they share no code."""
from __future__ import annotations

import contextlib
import io
import os
import sys
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import torch

from ..base import files
from ..base import known_classes as known
from ..base.arguments import is_url
from ..base.patching import Patches, class_names, has_state, numbered
from ..checkpoints import reading
from ..checkpoints.rank_state import Attributes
from ..checkpoints.store import Owner
from ..run.events import Listener
from ..run.protocol import Run
from ..run.state import Checkpoint
from .shared_internals import is_served, serving, wrap_local_loader


def _forgotten(owner: Any) -> Attributes | None:
    names = [name for names in known.entries(known.UNSAVED, owner) for name in names]
    return Attributes(owner, *filter(vars(owner).__contains__, names)) if names else None


def stateful(hooks: Iterable[Any], model: torch.nn.Module) -> dict[str, Any]:
    owners = {name: hook if has_state(hook) else _forgotten(hook) for name, hook in numbered(
        'hook', [hook for hook in hooks if has_state(hook) or _forgotten(hook)]).items()}
    for name, module in model.named_modules():
        owner = _forgotten(module)
        if owner is not None:
            owners[f'module.{name}'] = owner
    return owners


def read_checkpoint(path: str, safe_globals: dict[str, Any], verify: bool,
                    download: Callable[[str], bytes]) -> Checkpoint:
    if is_url(path):
        return reading.with_original_types(
            reading.load(io.BytesIO(download(path)), path, safe_globals, verify), path)
    return reading.read(Path(path).expanduser(), safe_globals, verify)


def drop_config(checkpoint: Checkpoint) -> None:
    """Both stacks' `resume` runs the text under `meta['config']` as Python."""
    if isinstance(checkpoint.get('meta'), dict):
        checkpoint['meta'].pop('config', None)


def load_safely(loader_class: Any, read: Callable[[str], Checkpoint], original: Callable[..., Any],
                filename: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock loading fails on its own checkpoints from torch 2.6, and runs their code before."""
    path = os.fspath(filename)
    if is_served(loader_class, path) or not os.path.isfile(os.path.expanduser(path)):
        return original(path, *args, **kwargs)
    checkpoint = read(path)
    drop_config(checkpoint)
    with serving(loader_class, path, checkpoint):
        return original(path, *args, **kwargs)


def check_initial_weights(loader_class: Any, read: Callable[[str], Checkpoint],
                          applies: Callable[[], bool] = lambda: True) -> Callable[[], None]:
    """Local files of `init_cfg` and `pretrained` go through the allow-list. Returns the undo."""
    def load(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        path = os.path.expanduser(filename)
        if os.path.isfile(path) and not reading.is_trusted(path) and applies():
            return read(path)
        return original(filename, *args, **kwargs)

    return wrap_local_loader(loader_class, load)


def hook_folder(out_dir: Any, work_dir: Path) -> Path | None:
    """Where a stock hook will save, given its `out_dir` before training. None if remote."""
    if not out_dir or Path(out_dir) == work_dir:
        return work_dir
    return None if is_url(str(out_dir)) else Path(os.path.abspath(out_dir)) / work_dir.name


def by_folder(work_dir: Path, templates: list[tuple[Path | None, str]]) -> dict[Path, list[str]]:
    return {folder: [template for its, template in templates if its == folder]
            for folder in (work_dir, *dict(templates)) if folder is not None}


def relocate_paths(record: dict[str, Any], folder: Path | None) -> None:
    """Shortens the paths of files that stock hooks delete to names, or moves them to `folder`."""
    for key, value in record.items():
        if key.startswith(('last_ckpt', 'best_ckpt')) and isinstance(value, str) and (
                not is_url(value)):
            name = os.path.basename(value)
            record[key] = name if folder is None else str(folder / name)


class PruningGuard(Listener):
    """Keeps the stack's hooks from deleting another branch's files, or those the user named."""

    def on_ready(self, run: Run) -> None:
        owner = run.find(Owner)
        if owner is None:
            return

        def remove(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
            if owner.may_remove(Path(path)):
                original(path, *args, **kwargs)
            else:
                run.warn_once(str(path), f'{path} is kept, because it was not written in this '
                                         'branch of the run, or the run was started from it.')

        removers = [vars(hook).get(name) for hook in run.hooks
                    if class_names(hook) & {'CheckpointHook', 'EvalHook'}
                    for name in ('file_backend', 'file_client')]
        for remover in {id(each): each for each in removers if hasattr(each, 'remove')}.values():
            run.patches.wrap(remover, 'remove', remove)


def hyperparameters(groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != 'params'} for group in groups]


def set_hyperparameters(groups: Iterable[dict[str, Any]], values: list[dict[str, Any]]) -> None:
    for group, settings in zip(groups, values):
        group.update(settings)


@contextlib.contextmanager
def writing_safely(run: Run) -> Iterator[None]:
    """In here, the runner's `save_checkpoint` is atomic, and spares other branches' files."""
    runner, owner = run.runner, run.find(Owner)

    def write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get('filename', args[1] if len(args) > 1 else None)
        if not isinstance(name, (str, os.PathLike)) or is_url(os.fspath(name)):
            return original(*args, **kwargs)
        with files.renaming(Path(name)) as partial:
            if 'filename' in kwargs:
                result = original(*args, **{**kwargs, 'filename': str(partial)})
            else:
                result = original(args[0], str(partial), *args[2:], **kwargs)
            with open(partial, 'rb') as file:
                os.fsync(file.fileno())
            if owner is not None:
                owner.make_room(Path(name))
        return result

    patches = Patches()
    savers = [base for base in type(runner).__mro__ if 'save_checkpoint' in vars(base)]
    for name in {base.__module__ for base in savers}:
        if callable(getattr(sys.modules.get(name), 'save_checkpoint', None)):
            patches.wrap(sys.modules[name], 'save_checkpoint', write)
    try:
        yield
    finally:
        patches.undo()
