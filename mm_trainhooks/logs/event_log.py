"""One TensorBoard run: the event files in a folder whose names end with a record's id."""
from __future__ import annotations

import os
import re
import shutil
import struct
from pathlib import Path
from typing import Any, Callable, Iterator

from . import internals
from .journal import Journal, Moment, Row, begun_at

EVENT_FILES = 'events.out.tfevents.*'
# An event lies between its length with a checksum, and a checksum of its own.
_HEAD, _FOOT = struct.Struct('<Q4x'), 4


class EventLog(Journal):
    @property
    def suffix(self) -> str:
        return f'.{self.record_id}'

    def files(self) -> dict[str, Path]:
        return {path.name[:-len(self.suffix)]: path
                for path in sorted(self.path.glob(EVENT_FILES + self.suffix))}

    def file(self, key: str) -> Path:
        return self.path / (key + self.suffix)

    def key_for_joined(self, sources: list[Path]) -> str:
        # Readers take files in the order of their names.
        return f'events.out.tfevents.{int(min(map(begun_at, sources), default=1)) - 1:010d}.joined'

    def take_over(self, writer: Any, begun: Path | None) -> None:
        """Send a closed `SummaryWriter` here, with the file that it had `begun` elsewhere."""
        self.path.mkdir(parents=True, exist_ok=True)
        if begun is not None:
            shutil.move(str(begun), self.file(begun.name))
        writer.log_dir, writer.filename_suffix = str(self.path), self.suffix
        internals.after_opening_event_file(writer, _put_last)


def _put_last(writer: Any, path: Path) -> None:
    """Give a new file a name that sorts after the others of its record.

    Its own name may not: this node's clock may be behind, and within one second the host's
    name and the process id decide.
    """
    others = set(path.parent.glob(EVENT_FILES + path.suffix)) - {path}
    newest = int(max(map(begun_at, others), default=0))
    if begun_at(path) <= newest:
        name = re.sub(r'\d+', f'{newest + 1:010d}', path.name, count=1)
        internals.rename_event_file(writer, path.with_name(name))


def stock_events(folder: Path, record_id: str | None) -> Iterator[Path]:
    """The event files in `folder`, but for those of other records than this."""
    for path in folder.glob(EVENT_FILES):
        owner = re.search(r'(?:\.\d+\.\d+|\.joined)\.([0-9a-f]{8})$', path.name)
        if owner is None or owner[1] == record_id:
            yield path


def is_torchs(writer: Any) -> bool:
    """A project's own hook may use tensorboardX, whose writer has other attributes."""
    return any(kind.__module__.startswith('torch.') for kind in type(writer).__mro__)


def close_writer(writer: Any) -> Path | None:
    """It opens another file when next used. Returns the one that it had, unless that is ours."""
    name = internals.event_file(writer)
    writer.close()
    return None if name is None or writer.filename_suffix else Path(os.path.abspath(name))


def event_rows(moment_of: Callable[[str, int], Moment | None], path: Path,
               wanted_until: Moment) -> Iterator[Row]:
    """`moment_of(tag, step)` is asked about scalars."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = path.stat().st_size
    with open(path, 'rb') as file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, = _HEAD.unpack(head)
            if not 0 < length <= size - file.tell() - _FOOT:  # torn by a kill
                return
            rest = file.read(length + _FOOT)
            try:
                event = Event.FromString(rest[:length])
            except DecodeError:
                return
            tag = next((value.tag for value in event.summary.value
                        if value.HasField('simple_value')), None)
            yield None if tag is None else moment_of(tag, event.step), head + rest
