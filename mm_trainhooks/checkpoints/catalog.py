"""Which checkpoints a run has, and in which order it should try them."""
from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Mapping

from ..run import ResumeError
from . import format
from .format import Branch, ResumeMeta
from .reading import UnusableCheckpointError, read_meta
from .rewind import Rewind

_STOCK_NAME = re.compile(r'(epoch_\d+|iter_\d+|best_.*)\.pth')


def is_checkpoint_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (format.RESUME_NAME, _STOCK_NAME))


@dataclass
class Entry:
    path: Path
    meta: dict[str, Any]
    stamp: ResumeMeta | None

    @classmethod
    def read(cls, path: Path) -> Entry:
        meta = read_meta(path)
        return cls(path, meta, ResumeMeta.of(meta, path))

    @property
    def line(self) -> Branch | None:
        return self.stamp.line if self.stamp else None

    @property
    def ours(self) -> bool:
        """Written by the plugin, not merely stamped by it."""
        return self.stamp is not None and self.stamp.writer == format.KEY

    @property
    def iter(self) -> int:
        count = self.stamp.position.iter if self.stamp else self.meta.get('iter')
        return count if isinstance(count, int) else -1

    @property
    def fingerprint(self) -> str:
        return format.fingerprint(self.meta)

    @property
    def lacks_state(self) -> bool:
        stamp = self.stamp or ResumeMeta()
        return stamp.stopgap or (self.ours and stamp.gradients_pending and not stamp.ended)

    def is_outdated(self, rewind: Rewind) -> bool:
        return rewind.outdates(self.iter, self.stamp.passed_over if self.stamp else ())

    def recency(self, line: Branch) -> tuple[Any, ...]:
        stamp = self.stamp or ResumeMeta(line=line)
        return (stamp.line.renumbered, self.iter, self.ours,
                not self.path.name.startswith('best_'), self.stamp is not None,
                stamp.position.epoch, bool(stamp.ended), not stamp.validation_pending)


def _template_pattern(template: str) -> re.Pattern[str]:
    return re.compile(r'\d+'.join(map(re.escape, re.split(r'\{[^}]*\}', template))))


class Catalog:
    """Only files named as checkpoints count: pretrained weights may lie in a work dir too."""

    def __init__(self, folders: Mapping[Path, Iterable[str]], rewind: Rewind | None = None,
                 run: str | None = None) -> None:
        self.folders = list(folders)
        self.rewind = rewind or Rewind()
        self._run = run
        self.entries: list[Entry] = []
        self.of_other_runs: list[Entry] = []
        self.unreadable: list[UnusableCheckpointError] = []
        for folder, templates in folders.items():
            patterns = [format.RESUME_NAME, _STOCK_NAME, *map(_template_pattern, templates)]
            for path in sorted(folder.iterdir()) if folder.is_dir() else ():
                if any(pattern.fullmatch(path.name) for pattern in patterns) and path.is_file():
                    self._add(path)
            # Some tools copy instead of linking, and keep nothing else.
            latest = folder / format.LATEST_LINK
            if latest.is_file() and not latest.is_symlink():
                self._add(latest)

    def _add(self, path: Path) -> None:
        try:
            entry = Entry.read(path)
        except UnusableCheckpointError as error:
            self.unreadable.append(error)
        else:
            foreign = self._run and entry.stamp and entry.stamp.run not in (None, self._run)
            (self.of_other_runs if foreign else self.entries).append(entry)

    def __bool__(self) -> bool:
        return bool(self.entries or self.unreadable)

    def current_line(self) -> Branch:
        stamped = [(line.number, entry.recency(line), line) for entry in self.entries
                   for line in [entry.line] if line is not None]
        if stamped:
            return max(stamped, key=lambda item: item[:2])[2]
        return Branch(0 if self.entries else self._first_free_line(),
                    ignored=self._left_by_an_earlier_run())

    def _first_free_line(self) -> int:
        """Someone who deletes the checkpoints to start over may well keep the best model."""
        for path in (folder / format.BEST_MODEL for folder in self.folders):
            with contextlib.suppress(ResumeError):
                line = Entry.read(path).line if path.is_file() else None
                if line is not None:
                    return line.number + 1
        return 0

    def _left_by_an_earlier_run(self) -> list[str]:
        """Stock files that are numbered higher, yet older, than the one marked as the latest."""
        names = set()
        for folder in self.folders:
            names |= {(folder / link).resolve().name for link in ('latest.pth', format.LATEST_LINK)}
            if (folder / 'last_checkpoint').is_file():
                names.add(Path((folder / 'last_checkpoint').read_text(errors='replace')
                               .strip()).name)
        marked = [entry for entry in self.entries if entry.path.name in names]
        if not marked:
            return []
        latest = max(marked, key=lambda entry: entry.path.stat().st_mtime)
        return [entry.fingerprint for entry in self.entries if entry.iter > latest.iter
                and entry.path.stat().st_mtime < latest.path.stat().st_mtime]

    def next_line(self, start_path: str | None = None, start: str | None = None) -> Branch:
        """A branch to which nothing that is here now belongs, except its start."""
        return Branch(self.current_line().number + bool(self.entries), start_path, start,
                    self.unstamped())

    def unstamped(self) -> list[str]:
        return [entry.fingerprint for entry in self.entries if not entry.stamp]

    def along(self, line: Branch) -> list[Entry]:
        """Best first. A file that lacks state comes last if there are whole ones of ours."""
        entries = [entry for entry in self.entries
                   if (entry.line.number == line.number if entry.line
                       else entry.fingerprint not in line.ignored)
                   and not entry.is_outdated(self.rewind)]
        have_own = any(entry.ours and not entry.lacks_state for entry in entries)
        return sorted(entries, reverse=True, key=lambda entry: (
            not (have_own and entry.lacks_state), entry.recency(line)))
