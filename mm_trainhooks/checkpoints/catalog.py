"""Which checkpoints a run has, and in which order it should try them."""
from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Mapping

from . import format
from .format import Line, Stamp
from .reading import UnusableCheckpointError, read_meta
from .rewind import Rewind

_STOCK_NAME = re.compile(r'(epoch_\d+|iter_\d+|best_.*)\.pth')


@dataclass
class Entry:
    path: Path
    meta: dict[str, Any]
    stamp: Stamp | None

    @classmethod
    def read(cls, path: Path) -> Entry:
        meta = read_meta(path)
        return cls(path, meta, Stamp.of(meta, path))

    @property
    def line(self) -> Line | None:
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
        stamp = self.stamp or Stamp()
        return stamp.stopgap or (self.ours and stamp.gradients_pending and not stamp.ended)

    def is_outdated(self, rewind: Rewind) -> bool:
        return rewind.outdates(self.iter, self.stamp.passed_over if self.stamp else ())

    def recency(self, line: Line) -> tuple[Any, ...]:
        stamp = self.stamp or Stamp(line=line)
        return (stamp.line.renumbered, self.iter, self.ours,
                not self.path.name.startswith('best_'), self.stamp is not None,
                stamp.position.epoch, bool(stamp.ended), not stamp.validation_pending)


def _template_pattern(template: str) -> re.Pattern[str]:
    return re.compile(r'\d+'.join(map(re.escape, re.split(r'\{[^}]*\}', template))))


class Catalog:
    """Only files named as checkpoints count: pretrained weights may lie in a work dir too."""

    def __init__(self, folders: Mapping[Path, Iterable[str]], rewind: Rewind | None = None) -> None:
        self.folders = list(folders)
        self.rewind = rewind or Rewind()
        self.entries: list[Entry] = []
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
            self.entries.append(Entry.read(path))
        except UnusableCheckpointError as error:
            self.unreadable.append(error)

    def __bool__(self) -> bool:
        return bool(self.entries or self.unreadable)

    def current_line(self) -> Line:
        stamped = [(line.number, entry.recency(line), line) for entry in self.entries
                   for line in [entry.line] if line is not None]
        if stamped:
            return max(stamped, key=lambda item: item[:2])[2]
        return Line(ignored=self._left_by_an_earlier_run())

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

    def next_line(self, start_path: str | None = None, start: str | None = None) -> Line:
        """A line to which nothing that is here now belongs, except its start."""
        return Line(self.current_line().number + bool(self.entries), start_path, start,
                    self.unstamped())

    def unstamped(self) -> list[str]:
        return [entry.fingerprint for entry in self.entries if not entry.stamp]

    def along(self, line: Line) -> list[Entry]:
        """Best first. A file that lacks state comes last if there are whole ones of ours."""
        entries = [entry for entry in self.entries
                   if (entry.line.number == line.number if entry.line
                       else entry.fingerprint not in line.ignored)
                   and not entry.is_outdated(self.rewind)]
        have_own = any(entry.ours and not entry.lacks_state for entry in entries)
        return sorted(entries, reverse=True, key=lambda entry: (
            not (have_own and entry.lacks_state), entry.recency(line)))
