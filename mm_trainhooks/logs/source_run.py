"""Finds the logs that lead up to a checkpoint. They may be another run's, so they are only read."""
from __future__ import annotations

import contextlib
import itertools
import math
import os
from pathlib import Path
from typing import Callable, Iterable, Iterator

from ..base import files
from ..run import ResumeError
from .journal import SOME_VALIDATION, Reader, begun_at
from .records import Record, Records

UNKNOWN_LAUNCH = math.inf


class SourceRun:
    """The work dir in which a checkpoint was written, as far as one of `folders` is that.

    `launch_in(folder)` tells when the launch that wrote it began, or None if it ran elsewhere.
    """

    def __init__(self, own: Records, folders: Iterable[Path], record_id: str | None,
                 launch_in: Callable[[Path], float | None]) -> None:
        self.records = own
        self.record: Record | None = None
        self._launch: float | None = None
        self._verdicts: dict[Path, bool] = {}  # on the launches' first logs: which led here
        candidates = []
        for folder in dict.fromkeys(map(os.path.realpath, folders)):
            with contextlib.suppress(ResumeError):  # another run's index, of a later format
                candidates.append(own if folder == own.home else Records(Path(folder)))
        for records in candidates:
            self.record = records.with_id(record_id)
            if self.record is not None:
                self.records = records
                return
        for records in candidates:
            launch = launch_in(records.work_dir)
            if launch is not None and (self._launch is None or launch < UNKNOWN_LAUNCH):
                self.records, self._launch = records, launch
                if launch < UNKNOWN_LAUNCH:
                    return

    def launches(self, stock: Iterable[Path], own: dict[Path, float], read: Reader,
                 iteration: int) -> list[Path]:
        """In order, the files to join: of `stock` launches, and our `own`, with their times."""
        if self.record is not None or self._launch is None:
            return sorted(own, key=lambda path: (own[path], path))
        times = {path: begun_at(path) for path in stock
                 if path not in own and not self._is_of_a_record(path)}
        if self._verdicts:  # a kill leaves the JSON log whole, so it is the one to go by
            outside = [path for path in times if not files.is_inside(path, self.records.work_dir)]
            shared = len(outside) > len(self._verdicts)  # and nothing tells whose each file is
            times = {path: time for path, time in times.items()
                     if not shared and self._led_here(path, time)}
            times.update(own)
            return sorted(times, key=lambda path: (times[path], path))
        # What we have joined before is only a last resort.
        earlier = {**{path: 0 if time > self._launch else time for path, time in own.items()},
                   **{path: time for path, time in times.items() if time <= self._launch}}
        paths = sorted(earlier, key=lambda path: (earlier[path], path))
        kept = leading_up(paths, read, iteration, any(
            earlier[path] == self._launch for path in paths[-1:]))
        self._verdicts = {path: path in kept for path in times}
        return kept

    def _led_here(self, path: Path, time: float) -> bool:
        launch = max(self._verdicts, key=lambda log: (
            log.parent == path.parent, begun_at(log) <= time, -abs(begun_at(log) - time)))
        return self._verdicts[launch]

    def _is_of_a_record(self, path: Path) -> bool:
        return any(path == self.records.where(record, log)
                   for record in self.records.all for log in record.paths)


def leading_up(logs: list[Path], read: Reader, iteration: int, last_did: bool) -> list[Path]:
    """Of launches' logs in order, those that led to `iteration`.

    A launch went on from the latest one before it that got as far as its first row. `last_did` is
    whether the last one is known to have led there.
    """
    def trained(log: Path, end: int) -> Iterator[int]:
        steps = (moment[0] for moment, _ in read(log, (end, 0)) if moment and not moment[1])
        return (step for step, _ in itertools.groupby(steps))

    def begins_after(log: Path, step: int) -> bool:
        """Such a launch may have added the validation that followed `step`."""
        return next((moment > (step, 0) for moment, _ in read(log, (0, 0))
                     if moment and moment != SOME_VALIDATION), True)

    if len(logs) < 2:
        return logs
    heads = {log: list(itertools.islice(trained(log, 0), 2)) for log in logs}
    strides = {log: head[-1] - head[0] for log, head in heads.items() if head}
    kept: list[Path] = []
    end = iteration + 1
    reach: dict[Path, int] = {}
    while True:
        reach = {log: reach[log] if reach.get(log, end) < end else max(
                     itertools.takewhile(end.__gt__, trained(log, end)))
                 for log in logs if heads[log] and heads[log][0] < end}
        if not reach:
            return kept
        furthest = max(reach.values())
        log = logs[-1] if last_did and logs[-1] in reach else next(
            log for log in reversed(reach)
            if reach[log] == furthest or reach[log] + strides[log] >= end)
        at = logs.index(log)
        kept[:0] = log, *(later for later in logs[at + 1:]
                          if later not in reach and begins_after(later, reach[log]))
        logs, end, last_did = logs[:at], heads[log][0], False
        if end <= strides[log]:  # it began from nothing
            return kept
