"""Gives a run one record, however many launches it takes. Only rank 0 does anything."""
from __future__ import annotations

import functools
import itertools
import os
import re
import time
from abc import abstractmethod
from pathlib import Path
from typing import Any, Callable, Iterable

from ..base import files
from ..base.arguments import is_url
from ..base.text import describe_error
from ..checkpoints import rank_state
from ..checkpoints.format import Branch, ResumeMeta
from ..run.protocol import Run
from ..run.state import Checkpoint
from .closing import LogCloser
from .event_log import EVENT_FILES, EventLog, close_writer, event_rows, is_torchs, stock_events
from .journal import Journal, Moment, Reader, begun_at, join
from .json_log import JsonLog, json_rows
from .records import Record, Records
from .sent_rows import SentRow, placed_by, read_tail
from .source_run import SourceRun
from .tracker import Tracker

PART = 'logs'

# Given a work dir, where its launches may have had a log if they kept no record.
Places = Callable[[Path], Iterable[Path]]


class LogResumer(LogCloser):
    """A stack says where its logs are, and what their rows mean."""

    records: Records
    record: Record

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        run.parts[PART] = self
        self._chosen = False
        self._journals: dict[str, Journal] = {}
        self._stock_paths: dict[Path, Path] = {}  # each with the record's file
        self._writers: list[Any] = []
        self._saved: dict[str, Any] = {}  # our part of the checkpoint resumed from
        self._without_history: list[str] = []
        self._validation_tags: set[str] = set()
        self._training_tags: set[str] = set()

    # What a stack adds.

    @abstractmethod
    def open_trackers(self) -> None:
        """Runs before the stack's `before_run`."""

    @abstractmethod
    def open_logs(self) -> None:
        """Call `keep_json` and then `keep_events`, for each log. The position is final."""

    @abstractmethod
    def launch_of(self, meta: dict[str, Any], work_dir: Path) -> float | None:
        """When the launch that wrote a checkpoint began, or None if it was not in `work_dir`."""

    @abstractmethod
    def moment_of_row(self, row: dict[str, Any]) -> Moment | None: ...

    @abstractmethod
    def moment_of_scalar(self, tag: str, step: int, validation: bool) -> Moment | None:
        """`validation` is whether the JSON log has this tag only in the rows of validations."""

    @abstractmethod
    def as_sent(self, row: dict[str, Any], last_iteration: int) -> SentRow | None:
        """What the stack gives a tracker for this row. It may be called from another thread."""

    @abstractmethod
    def scored_validations(self) -> list[Any]:
        """`SafeValidationHook`'s records, each with its `iteration` and `scores`."""

    # Which record.

    def choose(self, line: Branch, new_line: bool, path: str | None,
               checkpoint: Checkpoint | None) -> None:
        """Every rank calls, once the work dir is locked and the checkpoint chosen."""
        run = self.run
        if not run.ranks.is_main:
            return
        self._saved = _our_part(checkpoint, path)
        self.records = records = Records(run.work_dir, run.warn)
        original = records.part_from_original()
        if original:
            run.say(f'This work dir is a copy of {original}, and keeps logs and tracker runs of '
                    'its own from here on.')
        meta = checkpoint['meta'] if checkpoint else {}
        self._source_run = SourceRun(records, self._homes(line, path, meta) if checkpoint else (),
                              self._saved.get('record'), functools.partial(self.launch_of, meta))
        self._goes_on = run.resumed and not new_line
        self.record = self._record_of(line.number, path)
        self._last_opened, self.record.opened = self.record.opened, time.time()
        self._chosen = True
        records.write()
        self.open_trackers()

    def _homes(self, line: Branch, path: str | None, meta: dict[str, Any]) -> list[Path]:
        """Where the checkpoint may have been written, the likeliest first."""
        own = self.run.work_dir
        config = str(meta.get(self.run.state.config_key))
        named = ([self._saved['home']] if self._saved else
                 re.findall(r"^work_dir ?= ?'(.+)'$", config, re.MULTILINE))
        homes = list(map(Path, named))
        if path is None or is_url(path) or not os.path.isfile(path):
            return [own, *homes]
        around = [*Path(path).resolve().parents, *Path(path).absolute().parents]
        if line.start_path and own / line.start_path == Path(path):
            return [*around, *homes, own]
        return [own, *homes, *around]

    def _record_of(self, line: int, path: str | None) -> Record:
        records, saved, source_run = self.records, self._saved, self._source_run
        record = records.latest_of(line)
        if not self._goes_on:
            return records.add(line) if record is None or record.saved else record
        if (source_run.record is not None and source_run.records is records
                and source_run.record.line == line):
            record = source_run.record
        elif record is None:
            record = records.add(line)
            if (saved.get('home'), saved.get('line')) == (records.home, line):
                record.trackers.update(saved['trackers'])
                # The work dir was lost with its node, and `out_dir` has outlived it.
                if source_run.record is None and not files.is_inside(str(path), records.home):
                    record.id, record.paths = saved['record'], dict(saved.get('outside', {}))
                    source_run.records, source_run.record = records, record
        record.saved = True
        return record

    def on_stock_save(self, run: Run, meta: dict[str, Any]) -> None:
        self.on_saved(run)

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
        if self._without_history:
            run.say(f'No log that leads up to this checkpoint was found, so the rows up to '
                    f'iteration {run.position.iter} are missing from '
                    f'{" and ".join(dict.fromkeys(self._without_history))}.')

    def keep_json(self, log: str, usual: Path, stock: Places) -> Path:
        """Where the rows go."""
        record = self.record
        # Outside the work dir, any other run may append to the usual name, with or without us.
        outside = self.records.outside(record).get(log)
        if outside and record.id not in Path(outside).name:
            record.borrowed[log] = record.paths.pop(log)
        shared = not files.is_inside(usual, self.run.work_dir)
        path = self._place(log, usual, lambda path: not shared and not os.path.lexists(path),
                           lambda name: usual.with_name(f'{name}_{usual.name}'))
        path.parent.mkdir(parents=True, exist_ok=True)
        behind = [] if self._journals else self.trackers  # one log is enough for them
        undone = self._tail_reader(path)(
            lambda row: row.iteration <= self.run.position.iter) if behind else []
        self._go_back(log, JsonLog(path, record.id), stock,
                      lambda place: [place] * (place.is_file() and not place.is_symlink()),
                      functools.partial(json_rows, self._note_row))
        for tracker in behind:
            tracker.catch_up(self._tail_reader(path), undone)
        return path

    def _tail_reader(self, path: Path) -> Callable[..., list[SentRow]]:
        """Returns a reader of the log up to its present length."""
        return functools.partial(read_tail, path, path.stat().st_size if path.is_file() else 0,
                                 placed_by(self.scored_validations(), self.as_sent))

    def link_stock_path(self, stock: Path, path: Path) -> None:
        """Hooks and scripts read the rows where the stack would have put them."""
        if not os.path.lexists(stock):
            files.replace_link(stock, os.path.relpath(path.resolve(), stock.parent.resolve()))
            self._stock_paths[stock] = path

    def on_end(self, run: Run) -> None:
        super().on_end(run)
        for stock, path in self._stock_paths.items():
            if path.is_file() and not stock.is_symlink():  # the file system has no links
                files.copy(path, stock, durable=False)

    def keep_events(self, log: str, writer: Any, folder: Path, stock: Places) -> None:
        """Point a `SummaryWriter` at `folder`, or one below it if that holds another run."""
        if not is_torchs(writer):
            self.run.warn(f'A {type(writer).__module__} writer is not known, so its TensorBoard '
                          'run may show steps twice after a kill.')
            return
        begun = close_writer(writer)

        def claim(path: Path) -> bool:
            if path != folder:
                return _make_new(path)  # of two runs that start together, one gets it
            return all(file == begun for file in path.absolute().glob(EVENT_FILES))

        journal = EventLog(self._place(log, folder, claim, folder.joinpath), self.record.id)
        self._go_back(log, journal, stock,
                      lambda place: set(stock_events(place, self._saved.get('record'))) - {begun},
                      functools.partial(event_rows, self._note_scalar))
        journal.take_over(writer, begun)
        self._writers.append(writer)

    def _place(self, log: str, usual: Path, claim: Callable[[Path], bool],
               named: Callable[[str], Path]) -> Path:
        record, work_dir = self.record, self.run.work_dir
        if log not in record.paths:
            claimed = [self.records.where(each, log) for each in self.records.all]
            name = record.name + self.records.copy
            path = next((path for path in (usual, named(name))
                         if path not in claimed and claim(path)), named(f'{name}_{record.id}'))
            record.paths[log] = files.relative(path.absolute(), work_dir.absolute())
            self.records.write()
        return work_dir / record.paths[log]

    def _source(self, log: str, journal: Journal) -> Journal:
        """The log that a record kept up to the checkpoint."""
        record, parent, kind = self.record, self._source_run.record, type(journal)
        if parent is not None and parent is not record:
            return kind(self._source_run.records.where(parent, log) or journal.path, parent.id)
        if log in record.borrowed and self._goes_on:
            return kind(self.run.work_dir / record.borrowed[log], record.id)
        if parent is None and log in self._saved.get('outside', ()):  # of a work dir that is gone
            return kind(Path(self._saved['outside'][log]), self._saved['record'])
        return journal

    def _go_back(self, log: str, journal: Journal, stock: Places,
                 files_at: Callable[[Path], Iterable[Any]], read: Reader) -> None:
        """Make the log what it was at the checkpoint."""
        run, source = self.run, self._source(log, journal)
        self._journals[log] = journal
        if not run.resumed:
            journal.restore(journal, {})
        elif run.nothing_to_do and source is journal and journal.files():
            journal.keep_whole()  # with what the closing hooks logged after the last checkpoint
        else:
            mark = self._saved.get('marks', {}).get(log)
            places = list(stock(self._source_run.records.work_dir))
            # The others are for a work dir that has lost its index.
            others = (type(journal)(place, self._saved['record']) for place in places)
            fitting = None if mark is None else next(
                (each for each in itertools.chain([source], others) if each.fits(mark)), None)
            if fitting is not None:
                journal.restore(fitting, mark)
            else:
                self._join(journal, source, (file for at in places for file in files_at(at)), read)
        self.record.borrowed.pop(log, None)

    def _join(self, journal: Journal, source: Journal, stock: Iterable[Path], read: Reader) -> None:
        run = self.run
        own = {path: self._last_opened if path == journal.path else begun_at(path)
               for path in source.files().values() if self._goes_on or source is not journal}
        paths = self._source_run.launches(stock, own, read, run.position.iter)
        if not paths:
            self._without_history.append(str(journal.path))
        limit = (run.position.iter, int(not run.validation_pending))
        journal.replace(paths, join([functools.partial(read, path) for path in paths], limit))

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
                'outside': self.records.outside(self.record),
                'trackers': dict(self.record.trackers), 'marks': self._marks()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`choose` has read it already: trackers start before anything is loaded."""

    def _marks(self) -> dict[str, Any]:
        run = self.run
        try:
            for writer in self._writers:
                writer.flush()
            if run.phase != 'saving' and not run.state.stock_saves_are_whole:
                return {}  # the loggers have yet to see this iteration
            return {log: journal.mark() for log, journal in self._journals.items()}
        except Exception as error:  # TensorBoard raises whatever ended its thread
            run.warn_once('marks', f'The logs could not be flushed for the checkpoint: {error}')
            return {}

    # The trackers.

    def start_tracker(self, tracker: Tracker, start: Callable[[], None]) -> bool:
        """`start` raises only where the stack would: the tracker is down.

        A run that is under way then does without it, and a later launch sends the rows.
        """
        try:
            start()
        except Exception as error:
            tracker.sender.close()
            if not self.run.resumed:
                raise
            self.run.warn(f'{tracker.name} could not be opened, so this launch trains without '
                          f'it. {describe_error(error)}')
            return False
        self.trackers.append(tracker)
        self.records.write()
        return True


def _make_new(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _our_part(checkpoint: Checkpoint | None, path: str | None) -> dict[str, Any]:
    stamp = ResumeMeta.of(checkpoint['meta'], path) if checkpoint else None
    parts = rank_state.StoredRanks(stamp.ranks, str(path)).parts(0) if stamp else {}
    return rank_state.value_of(parts[PART]) if PART in parts else {}
