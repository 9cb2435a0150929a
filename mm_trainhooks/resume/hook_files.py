"""Keeps a hook that is called a second time from spoiling the files of its first call."""
from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from pathlib import Path, PurePath
from typing import Any, Iterator

from ..base.patching import Patches
from ..checkpoints.catalog import is_checkpoint_name
from ..run.events import Listener
from ..run.protocol import Run

_MOST_FILES = 2000
_MOST_BYTES_COPIED = 256 * 2**20
_OURS = ('status.json', 'run_logs.json', 'recovery.json', 'run_id.json')


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """The first of those in and below a folder, nearest first. Links are not followed."""
    def walk() -> Iterator[os.DirEntry[str]]:
        folders = [str(folder)]
        for each in folders:
            with contextlib.suppress(OSError), os.scandir(each) as entries:
                for entry in entries:
                    if not entry.name.startswith('.') and entry.name not in _OURS:
                        folders += [entry.path] * entry.is_dir(follow_symlinks=False)
                        yield entry

    return itertools.islice(walk(), _MOST_FILES)


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and the time of each file that a hook may have written, and of each folder."""
    versions = {}
    for entry in _entries(folder):
        with contextlib.suppress(OSError):
            if not entry.is_symlink() and not is_checkpoint_name(entry.name):
                versions[os.path.relpath(entry.path, folder)] = (
                    0 if entry.is_dir() else entry.stat().st_size, entry.stat().st_mtime_ns)
    return versions


def _mirror(folder: Path, scratch: Path) -> None:
    """A hook may read what it wrote earlier. Checkpoints and linked folders stay where they are."""
    scratch.mkdir()
    for entry in _entries(folder):
        twin = scratch / os.path.relpath(entry.path, folder)
        if entry.is_dir(follow_symlinks=False):
            twin.mkdir()
        elif entry.is_dir() or is_checkpoint_name(entry.name):
            twin.symlink_to(entry.path)
    room = _MOST_BYTES_COPIED
    for name, (size, _) in sorted(_versions(folder).items(), key=lambda item: item[1]):
        room -= size
        with contextlib.suppress(OSError):
            if room >= 0 and (folder / name).is_file():
                shutil.copy2(folder / name, scratch / name)


class _Remover(Listener):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_close(self, run: Run) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)  # it follows no link


@contextlib.contextmanager
def in_scratch_folder(run: Run, hook: Any) -> Iterator[None]:
    """In here, paths into the work dir on the runner and the hook lead to a copy of it.

    Afterwards the copy becomes a link to the work dir, for the paths that the hook has handed on.
    """
    work_dir, patches = str(run.work_dir), Patches()
    scratch = Path(tempfile.mkdtemp(prefix='mm_trainhooks-replay-'), run.work_dir.name)
    run.listen(_Remover(scratch.parent))
    _mirror(run.work_dir, scratch)

    def moved(value: Any, old: str, new: str) -> Any:
        if isinstance(value, (str, PurePath)) and (os.sep in str(value) or os.path.isdir(value)):
            path = os.path.abspath(value)
            if path == old or path.startswith(old + os.sep):
                return type(value)(new + path[len(old):] + os.sep * str(value).endswith(os.sep))
        return value

    config = getattr(run.runner, 'cfg', None)
    named = getattr(config, 'work_dir', None)
    for owner in (run.runner, hook):
        for name, value in list(vars(owner).items()):
            if moved(value, work_dir, str(scratch)) is not value:
                patches.set(owner, name, moved(value, work_dir, str(scratch)))
    try:
        if named:
            config.work_dir = str(scratch)  # type: ignore[union-attr]
        yield
    finally:
        if named:
            config.work_dir = named  # type: ignore[union-attr]
        patches.undo()
        vars(hook).update({name: moved(value, str(scratch), work_dir)
                           for name, value in vars(hook).items()})
        shutil.rmtree(scratch)
        scratch.symlink_to(work_dir)


def _open_files(hook: Any) -> list[Any]:
    return [value for value in vars(hook).values()
            if issubclass(type(value), io.IOBase) and not value.closed and value.writable()
            and isinstance(getattr(value, 'name', None), str) and os.path.isfile(value.name)]


@contextlib.contextmanager
def _refilled(folder: Path) -> Iterator[None]:
    """A hook that empties the folder as an epoch begins must not lose the first half of it."""
    def link_if_missing(source: str, target: str) -> None:
        with contextlib.suppress(OSError):
            os.link(source, target)

    with tempfile.TemporaryDirectory(prefix='.mm_trainhooks.', dir=folder.parent) as spare:
        shutil.copytree(folder, spare, True, copy_function=link_if_missing, dirs_exist_ok=True)
        try:
            yield
        finally:
            with contextlib.suppress(shutil.Error):  # over links that are still there
                shutil.copytree(spare, folder, True, copy_function=link_if_missing,
                                dirs_exist_ok=True)


class EpochFiles:
    """The files that hooks wrote as the epoch began. A resume in mid-epoch begins it again."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._written: dict[str, tuple[Any, list[str]]] = {}  # for each hook

    def state_dict(self) -> dict[str, dict[str, int]]:
        """For each hook, the size of each of its files."""
        sizes: dict[str, dict[str, int]] = {}
        for path, (hook, names) in self._written.items():
            for file in _open_files(hook):
                file.flush()
            for name in names:
                with contextlib.suppress(OSError):
                    sizes.setdefault(path, {})[name] = (self._run.work_dir / name).stat().st_size
        return sizes

    @contextlib.contextmanager
    def around(self, path: str, hook: Any, saved: dict[str, int] | None) -> Iterator[None]:
        """With `saved`, those files get back what they held at the checkpoint."""
        folder, alone = self._run.work_dir, self._run.ranks.size == 1
        with contextlib.ExitStack() as copies:
            kept = {}
            for name, size in (saved or {}).items():
                with contextlib.suppress(OSError), open(folder / name, 'rb') as file:
                    if os.fstat(file.fileno()).st_size >= size:
                        kept[name] = copy = copies.enter_context(tempfile.TemporaryFile())
                        shutil.copyfileobj(file, copy)
                        copy.truncate(size)
                        copy.seek(0)
            for name in saved or ():
                if self._run.ranks.is_main and (folder / name).is_dir():
                    copies.enter_context(_refilled(folder / name))
            before = _versions(folder) if self._run.ranks.is_main else {}
            yield
            after = _versions(folder) if self._run.ranks.is_main else {}
            handles = {os.path.relpath(file.name, folder): file for file in _open_files(hook)}
            # A text file that this rank has not open may be open on another.
            names = [*(name for name in handles if not name.startswith(os.pardir)), *(
                name for name, version in after.items() if version != before.get(name)
                and name not in handles and (alone or name.endswith(('.pt', '.pth', '.npy'))
                                             or (folder / name).is_dir()))]
            for name in kept.keys() & set(names):
                if name in handles:
                    handles[name].flush()
                with open(folder / name, 'wb') as target:
                    shutil.copyfileobj(kept[name], target)
                if name in handles:
                    handles[name].seek(0, os.SEEK_END)
            self._written[path] = hook, list(dict.fromkeys([*names, *kept]))
