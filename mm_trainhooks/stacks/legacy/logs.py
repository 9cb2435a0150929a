"""One record on MMCV 1.x, where each log and tracker is a logger hook."""
from __future__ import annotations

import contextlib
import functools
import itertools
import json
import time
from pathlib import Path
from typing import Any, Callable

from ...base import files
from ...base.arguments import is_url
from ...base.patching import Patches, class_names
from ...logs.clearml_task import ClearmlTask
from ...logs.journal import SOME_VALIDATION, Moment, begun_at, timestamp_in
from ...logs.mlflow_run import MlflowRun
from ...logs.resumer import LogResumer
from ...logs.sent_rows import SentRow, numbers_in
from ...logs.source_run import UNKNOWN_LAUNCH
from ...logs.wandb_run import WandbRun
from ...run.protocol import Run
from ...validation import records as validations
from .parts import LoggerHook
from .smoothing import Smoothing

_JSON = '.log.json'
# Trackers don't get these. They do get the rate, but the log's five decimals leave little of it.
_NOT_SENT = ('epoch', 'iter', 'lr', 'memory', 'time', 'data_time')


class LegacyLogResumer(LogResumer):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._runner = run.runner
        self._loggers = [hook for hook in run.hooks if isinstance(hook, LoggerHook)]
        self._tracked: list[Any] = []
        self._smoothing = run.shared(Smoothing)
        # Of the iteration resumed from, as the logs were joined: whether they have its row.
        self._has_row = False
        self._has_events = False
        self._lacking_events: list[Any] = []

    def on_prepare(self, run: Run) -> None:
        """Under a timestamp that is fixed, this launch's header would follow an earlier link."""
        stock = run.work_dir / f'{getattr(self._runner, "timestamp", None)}{_JSON}'
        if run.ranks.is_main and stock.is_symlink():
            stock.unlink()

    def _hooks(self, kind: str) -> list[Any]:
        return [hook for hook in self._loggers if f'{kind}LoggerHook' in class_names(hook)]

    def open_logs(self) -> None:
        texts = self._hooks('Text')
        if texts:
            begun = Path(texts[0].json_log_path)
            path = self.keep_json('json', self.run.work_dir / f'{self.record.name}{_JSON}',
                                  _json_logs)
            _move_header(begun, path)
            self.link_stock_path(begun, path)
            for hook in texts:
                self.run.patches.set(hook, 'json_log_path', str(path))
        for number, hook in enumerate(self._hooks('Tensorboard'), 1):
            if not is_url(str(hook.log_dir)):
                folder, self._has_events = Path(hook.log_dir).absolute(), False
                self.keep_events(f'tensorboard {number}', hook.writer, folder, functools.partial(
                    _below, files.relative(folder, self.run.work_dir)))
                if not self._has_events:
                    self._lacking_events.append(hook)

    def on_ready(self, run: Run) -> None:
        """CheckpointHook comes before the loggers, and the launch may have died in between."""
        if self._smoothing.unlogged is None:
            return
        marked = bool(self._saved.get('marks'))  # so the loggers had had their turn
        boards = self._hooks('Tensorboard')
        lacking = run.ranks.share([  # on a GPU, TextLoggerHook enters a collective
            not marked and (hook in self._lacking_events if hook in boards else not self._has_row)
            for hook in self._loggers])
        if any(lacking):
            self._smoothing.log_late(run, list(itertools.compress(self._loggers, lacking)))

    def launch_of(self, meta: dict[str, Any], work_dir: Path) -> float | None:
        """A checkpoint names no launch, but each log begins with the launch's `meta`."""
        logs = _json_logs(work_dir)
        if not logs:
            return UNKNOWN_LAUNCH
        try:
            saved = time.mktime(time.strptime(meta['time']))
        except (KeyError, TypeError, ValueError):
            saved = UNKNOWN_LAUNCH
        return max((begun_at(log) for log in logs
                    if (timestamp_in(log.name) or 0) <= saved and _has_meta(log, meta)),
                   default=None)

    def moment_of_row(self, row: dict[str, Any]) -> Moment | None:
        moment = self._moment(row)
        self._has_row |= moment == (self.run.position.iter, 0)
        return moment

    def _moment(self, row: dict[str, Any]) -> Moment | None:
        if not all(isinstance(row.get(key), int) for key in ('epoch', 'iter')):
            return None
        run = self.run
        if row.get('mode') != 'train':  # its `iter` counts the batches of the validation
            whole = run.by_epoch and all(hook.by_epoch for hook in run.evaluators)  # type: ignore[attr-defined]
            return (row['epoch'] * len(run.loader), 1) if whole else SOME_VALIDATION
        in_epoch = run.by_epoch and self._hooks('Text')[0].by_epoch
        return row['iter'] + ((row['epoch'] - 1) * len(run.loader) if in_epoch else 0), 0

    def scored_validations(self) -> list[validations.Validation]:
        return validations.read(self.run.work_dir)

    def as_sent(self, row: dict[str, Any], last_iteration: int) -> SentRow | None:
        moment = self._moment(row)
        if moment is None:
            return None
        values = {f'{row.get("mode")}/{name}': value for name, value in numbers_in(row).items()
                  if name not in _NOT_SENT}
        if moment == SOME_VALIDATION:
            return SentRow(last_iteration, None, values, is_training=False, is_guess=True)
        step = moment[0] + moment[1]  # after an epoch, the hooks count one iteration too many
        return SentRow(step, step, values, is_training=not moment[1])

    def moment_of_scalar(self, tag: str, step: int, validation: bool) -> Moment | None:
        if tag.startswith('val/'):  # after an epoch, the hooks count one iteration too many
            return step - self.run.by_epoch, 1
        # InformationWriter's come before the checkpoint.
        self._has_events |= (step == self.run.position.iter and tag.startswith('train/')
                             and not tag.endswith('_epoch'))
        return None if tag.startswith(('learning_rate', 'momentum')) else (step, 0)

    def open_trackers(self) -> None:
        for kind, start in (('Wandb', self._start_wandb), ('Mlflow', self._start_mlflow),
                            ('ClearML', self._start_clearml)):
            for hook in self._hooks(kind):
                self._tracked.append(hook)
                self.run.patches.wrap(hook, 'before_run', functools.partial(start, hook))

    def _start_wandb(self, hook: Any, before_run: Callable[[Any], None], runner: Any) -> None:
        tracker = WandbRun(self.run, hook.wandb, self.record.trackers, 'wandb')
        tracker.sets_steps = getattr(hook, 'with_step', True)

        def start() -> None:
            tracker.open(hook.init_kwargs or {}, lambda arguments: _call_with(
                hook, {'init_kwargs': arguments, 'wandb': tracker.allowing_edits()}, before_run,
                runner))
            tracker.intercept(hook, 'wandb')
            tracker.plot_by_iteration()

        if not self.start_tracker(tracker, start):
            self._silence(hook)

    def _start_mlflow(self, hook: Any, before_run: Callable[[Any], None], runner: Any) -> None:
        tracker = MlflowRun(self.run, hook.mlflow, self.record.trackers,
                            f'mlflow {hook.exp_name or "Default"}')

        def start() -> None:
            tracker.open(lambda: _call_with(hook, {'params': None}, before_run, runner))
            tracker.intercept(hook, 'mlflow')
            tracker.log_params(getattr(hook, 'params', None) or {})

        if not self.start_tracker(tracker, start):
            self._silence(hook)

    def _start_clearml(self, hook: Any, before_run: Callable[[Any], None], runner: Any) -> None:
        tracker = ClearmlTask(self.run, hook.clearml, self.record.trackers, 'clearml')
        if not self.start_tracker(tracker, lambda: tracker.open(
                hook.init_kwargs or {}, lambda arguments: _call_with(
                    hook, {'init_kwargs': arguments}, before_run, runner))):
            self._silence(hook)

    def _silence(self, hook: Any) -> None:
        """It still takes its turns, since the last logger hook empties the buffer for all."""
        for name in ('log', 'after_train_iter', 'after_train_epoch', 'after_val_epoch',
                     'after_run'):
            self.run.patches.set(hook, name, functools.partial(getattr(LoggerHook, name), hook))
        LoggerHook.before_run(hook, self._runner)

    def closers(self) -> dict[str, Callable[[], Any]]:
        # The next launch needs the log, which TextLoggerHook may be set to delete after an upload.
        return {f'{type(hook).__name__} {number}': functools.partial(
                    _call_with, hook, {'keep_local': True}, hook.after_run, self._runner)
                for number, hook in enumerate(self._loggers, 1) if hook not in self._tracked}


def _json_logs(work_dir: Path) -> list[Path]:
    return [path for path in work_dir.glob(f'*{_JSON}') if not path.is_symlink()]


def _below(path: str, work_dir: Path) -> list[Path]:
    return [work_dir / path]


def _has_meta(log: Path, meta: dict[str, Any]) -> bool:
    with contextlib.suppress(OSError, ValueError), open(log, 'rb') as file:
        header = json.loads(file.readline())
        return isinstance(header, dict) and all(
            header[key] == meta.get(key) for key in ('config', 'seed', 'exp_name') if key in header)
    return False


def _call_with(hook: Any, attributes: dict[str, Any], stage: Callable[[Any], None],
               runner: Any) -> None:
    patches = Patches()
    for name, value in attributes.items():
        patches.set(hook, name, value)
    try:
        stage(runner)
    finally:
        patches.undo()


def _move_header(begun: Path, path: Path) -> None:
    """Each launch begins a file with its `meta`. The record has it once, as tools expect."""
    if not begun.is_file():
        return
    with open(begun, 'rb') as file:
        header = file.readline()
        # A launch within the same second as an earlier one, or under a fixed name, has its file.
        has_rows = any(line.startswith(b'{"mode"') for line in file)
    if not path.is_file() or not path.stat().st_size:
        path.write_bytes(header)
    if not has_rows:
        begun.unlink()
