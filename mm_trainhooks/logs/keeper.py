"""Gives a run one record, however many launches it takes. Only rank 0 does anything."""
from __future__ import annotations

import functools
import glob
import os
import sys
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

from ..base import files
from ..base.arguments import is_url
from ..checkpoints import rank_state
from ..checkpoints.format import Line, Stamp
from ..run.events import Listener
from ..run.protocol import Run
from ..run.state import Checkpoint
from .courier import Courier, cut_exit_short
from .event_log import EVENT_FILES, EventLog, close_writer, event_rows, is_torchs
from .journal import Journal, Moment, Row, begun_at, join
from .json_log import JsonLog, json_rows
from .records import Record, Records
from .tracker import Tracker

PART = 'logs'
CLOSING_SECONDS = 5  # for all trackers together, at a suspension or a failure
EXIT_SECONDS = 2  # for Python's exit, after one of them did not answer
LAST_ROWS_SECONDS = 60  # for each call, when training is over


class LogKeeper(Listener, ABC):
    """A stack says where its logs are, and what their rows mean."""

    records: Records
    record: Record

    def __init__(self, run: Run) -> None:
        self.run = run
        run.parts[PART] = self
        run.patches.set(run, 'close_loggers', self._suspend)
        self.trackers: list[Tracker] = []
        self._chosen = False
        self._journals: dict[str, Journal] = {}
        self._writers: list[Any] = []
        self._saved: dict[str, Any] = {}  # our part of the checkpoint resumed from
        self._parent: Record | None = None  # whose logs lead up to that checkpoint
        self._validation_tags: set[str] = set()
        self._training_tags: set[str] = set()
        self._abandoned = False

    # What a stack adds.

    @abstractmethod
    def open_trackers(self) -> None:
        """Before the stack's `before_run`."""

    @abstractmethod
    def open_logs(self) -> None:
        """Call `keep_json` and then `keep_events`, for each log. The position is final."""

    @abstractmethod
    def moment_of_row(self, row: dict[str, Any]) -> Moment | None: ...

    @abstractmethod
    def moment_of_scalar(self, tag: str, step: int, validation: bool) -> Moment | None:
        """`validation` is whether the JSON log has this tag only in the rows of validations."""

    @abstractmethod
    def closers(self) -> dict[str, Callable[[], Any]]:
        """By name, what closes each logger that is not one of `trackers`."""

    # Which record.

    def choose(self, line: Line, new_line: bool, path: str | None,
               checkpoint: Checkpoint | None) -> None:
        """Every rank calls, once the work dir is locked and the checkpoint chosen."""
        run = self.run
        if not run.ranks.is_main:
            return
        self._saved = _our_part(checkpoint, path)
        self._origin = self.records = records = Records(run.work_dir)
        original = records.part_from_original()
        if original:
            run.say(f'This work dir is a copy of {original}, and keeps logs and tracker runs of '
                    'its own from here on.')
        self._parent = records.with_id(self._saved.get('record'))
        if self._parent is None and path and self._is_from_elsewhere(line, path):
            self._origin = Records(Path(path).parent)
            self._parent = self._origin.with_id(self._saved.get('record'))
        self.record = self._record_of(line.number, goes_on=run.resumed and not new_line)
        self._last_opened, self.record.opened = self.record.opened, time.time()
        self._chosen = True
        records.write()
        self.open_trackers()

    def _is_from_elsewhere(self, line: Line, path: str) -> bool:
        run = self.run
        return (line.start_path is not None and not is_url(path)
                and run.work_dir / line.start_path == Path(path)
                and Path(path).parent not in run.state.stock_folders
                and not files.is_inside(path, run.work_dir))

    def _record_of(self, line: int, goes_on: bool) -> Record:
        records, parent = self.records, self._parent
        record = records.latest_of(line)
        if not goes_on:
            return records.add(line) if record is None or record.saved else record
        if parent is not None and parent in records.all and parent.line == line:
            record = parent
        elif record is None:
            record = records.add(line)
            # The work dir was lost with its node, and `out_dir` has outlived it.
            if (self._saved.get('home'), self._saved.get('line')) == (records.home, line):
                record.trackers.update(self._saved['trackers'])
        record.saved = True
        return record

    def on_saved(self, run: Run) -> None:
        if self._chosen and not self.record.saved:
            self.record.saved = True
            try:
                self.records.write()
            except OSError as error:
                run.warn(f'{self.records.path} was not written: {error}')

    # The logs.

    def on_load(self, run: Run) -> None:
        if not self._chosen:
            return
        self.open_logs()
        self.records.write()
        if self._journals:
            paths = dict.fromkeys(str(journal.path) for journal in self._journals.values())
            run.say(f'All launches of this run log their scalars to {" and ".join(paths)}.')

    def keep_json(self, log: str, stock_path: Path, stock_pattern: str) -> Path:
        """Where the rows go. `stock_pattern` finds those of launches that kept no record."""
        path = self._place(log, stock_path, os.path.lexists,
                           lambda name: stock_path.with_name(f'{name}_{stock_path.name}'))
        journal = JsonLog(path, self.record.id)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._go_back(log, journal, self._stock(stock_pattern),
                      functools.partial(json_rows, self._note_row))
        return path

    def keep_events(self, log: str, writer: Any, folder: Path, stock_pattern: str) -> None:
        """Point a `SummaryWriter` at `folder`, or one below it if that holds another run."""
        if not is_torchs(writer):
            self.run.warn(f'A {type(writer).__module__} writer is not known, so its TensorBoard '
                          'run may show steps twice after a kill.')
            return
        begun = close_writer(writer)
        path = self._place(log, folder, lambda path: any(
            file != begun for file in path.absolute().glob(EVENT_FILES)), folder.joinpath)
        journal = EventLog(path, self.record.id)
        stock = (file for file in self._stock(f'{stock_pattern}/{EVENT_FILES}') if file != begun)
        self._go_back(log, journal, stock, functools.partial(event_rows, self._note_scalar))
        journal.take_over(writer, begun)
        self._writers.append(writer)

    def _stock(self, pattern: str) -> Iterator[Path]:
        folder = glob.escape(str(self._origin.work_dir.absolute()))
        return map(Path, glob.iglob(os.path.join(folder, pattern)))

    def _place(self, log: str, usual: Path, taken: Callable[[Path], bool],
               named: Callable[[str], Path]) -> Path:
        record, work_dir = self.record, self.run.work_dir
        if log not in record.paths:
            claimed = [self.records.where(each, log) for each in self.records.all]
            name = record.name + self.records.copy
            path = next((path for path in (usual, named(name))
                         if not taken(path) and path not in claimed), named(f'{name}_{record.id}'))
            record.paths[log] = files.relative(path.absolute(), work_dir.absolute())
            self.records.write()
        return work_dir / record.paths[log]

    def _go_back(self, log: str, journal: Journal, stock: Iterable[Path],
                 read: Callable[[Path, Moment], Iterable[Row]]) -> None:
        """Make the log what it was at the checkpoint."""
        run, record = self.run, self.record
        self._journals[log] = journal
        kind, mark = type(journal), self._saved.get('marks', {}).get(log)
        source = journal
        if log in record.borrowed and self._parent is record:
            source = kind(run.work_dir / record.borrowed[log], record.id)
        elif self._parent is not None and self._parent is not record:
            source = kind(self._origin.where(self._parent, log) or journal.path, self._parent.id)
        if not run.resumed:
            journal.restore(journal, {})
        elif run.nothing_to_do and source is journal and journal.files():
            journal.keep_whole()  # with what the closing hooks logged after the last checkpoint
        elif mark is not None and source.fits(mark):
            journal.restore(source, mark)
        else:
            sources = {path.absolute(): begun_at(path) for path in source.files().values()}
            if self._parent is None:
                sources.update((path.absolute(), begun_at(path)) for path in stock
                               if not self._is_of_a_record(path))
            if kind is JsonLog and journal.path.absolute() in sources:
                sources[journal.path.absolute()] = self._last_opened
            paths = sorted(sources, key=lambda path: (sources[path], path))
            limit = (run.position.iter, int(not run.validation_pending))
            journal.replace(paths, join([functools.partial(read, path) for path in paths], limit))
        record.borrowed.pop(log, None)

    def _is_of_a_record(self, path: Path) -> bool:
        origin = self._origin
        return any(path.name.endswith(f'.{record.id}') or any(
            (origin.work_dir / own).absolute() == path.absolute() for own in record.paths.values())
            for record in origin.all)

    def _note_row(self, row: dict[str, Any]) -> Moment | None:
        moment = self.moment_of_row(row)
        if moment is not None:
            (self._validation_tags if moment[1] else self._training_tags).update(row)
        return moment

    def _note_scalar(self, tag: str, step: int) -> Moment | None:
        return self.moment_of_scalar(
            tag, step, tag in self._validation_tags and tag not in self._training_tags)

    def state_dict(self) -> dict[str, Any]:
        if not self._chosen:
            return {}
        return {'record': self.record.id, 'line': self.record.line, 'home': self.records.home,
                'trackers': dict(self.record.trackers), 'marks': self._marks()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`choose` has read it already: trackers start before anything is loaded."""

    def _marks(self) -> dict[str, Any]:
        run = self.run
        if run.phase != 'saving' and not run.state.stock_saves_are_whole:
            return {}  # the loggers have yet to see this iteration
        try:
            for writer in self._writers:
                writer.flush()
            return {log: journal.mark() for log, journal in self._journals.items()}
        except Exception as error:  # TensorBoard raises whatever ended its thread
            run.warn_once('marks', f'The logs could not be flushed for the checkpoint: {error}')
            return {}

    # The trackers.

    def start_tracker(self, tracker: Tracker, start: Callable[[], None]) -> bool:
        """A run that is under way does without a tracker that is down. A new one is refused."""
        try:
            start()
        except Exception as error:
            tracker.courier.close()
            if not self.run.resumed:
                raise
            self.run.warn(f'{tracker.name} could not be opened, so it misses this launch. '
                          f'{type(error).__name__}: {error}')
            return False
        self.trackers.append(tracker)
        self.records.write()
        return True

    def _suspend(self) -> None:
        """The checkpoint is on disk. Close all loggers, and wait only briefly for them."""
        if not self._chosen:
            return
        couriers = []
        for name, close in self.closers().items():
            couriers.append(Courier(self.run, name))
            couriers[-1].send(close)
        for tracker in self.trackers:
            tracker.suspend()
        self._abandoned = not self._wait_briefly(couriers)
        for courier in couriers:
            courier.close()

    def _wait_briefly(self, others: Iterable[Courier] = ()) -> bool:
        end = time.monotonic() + CLOSING_SECONDS
        late = [courier.name for courier in (*(each.courier for each in self.trackers), *others)
                if not courier.wait(max(end - time.monotonic(), 0))]
        if late:
            self.run.warn(f'Leaving without {" and ".join(late)}, which did not finish within '
                          f'{CLOSING_SECONDS} s and may miss the last rows.')
        return not late

    def on_end(self, run: Run) -> None:
        """The last checkpoint is on disk, and the stack closes its trackers as it always does."""
        while self.trackers:
            tracker = self.trackers[-1]
            if not tracker.courier.wait_while_it_moves(LAST_ROWS_SECONDS):
                run.warn(f'{tracker.name} has not answered for {LAST_ROWS_SECONDS} s, and misses '
                         'the last rows.')
            self._release(self.trackers.pop())

    def on_error(self, run: Run, error: BaseException) -> None:
        for tracker in self.trackers:
            tracker.fail()
        self._abandoned = not self._wait_briefly()

    def on_close(self, run: Run) -> None:
        if run.nothing_to_do:
            self.on_end(run)
        while self.trackers:
            self._release(self.trackers.pop())
        if self._abandoned:
            code = getattr(sys.exc_info()[1], 'code', None)
            cut_exit_short(code if isinstance(code, int) else 1, EXIT_SECONDS)

    @staticmethod
    def _release(tracker: Tracker) -> None:
        tracker.courier.close()
        tracker.patches.undo()


def _our_part(checkpoint: Checkpoint | None, path: str | None) -> dict[str, Any]:
    stamp = Stamp.of(checkpoint['meta'], path) if checkpoint else None
    parts = rank_state.StoredRanks(stamp.ranks, str(path)).parts(0) if stamp else {}
    return rank_state.value_of(parts[PART]) if PART in parts else {}
