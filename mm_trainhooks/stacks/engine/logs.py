"""One record on MMEngine, whose visualizer has started its back ends before any hook is built."""
from __future__ import annotations

import functools
import glob
import importlib
import os
import time
from pathlib import Path
from typing import Any, Callable

from mmengine.hooks import LoggerHook

from ...base import files
from ...base.arguments import is_url
from ...base.patching import class_names
from ...logs.clearml_task import ClearmlTask
from ...logs.journal import SOME_VALIDATION, Moment, timestamp_in
from ...logs.mlflow_run import MlflowRun, follow_move
from ...logs.resumer import LogResumer, Places
from ...logs.sent_rows import SentRow, numbers_in
from ...logs.source_run import UNKNOWN_LAUNCH
from ...logs.wandb_run import WandbRun
from ...run.protocol import Run
from ...validation import records as validations
from . import back_ends


def _folders(work_dir: Path) -> list[Path]:
    return list(map(Path, glob.glob(os.path.join(glob.escape(str(work_dir)), '*', ''))))


class EngineLogResumer(LogResumer):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._runner = run.runner
        self._loggers = [hook for hook in run.hooks if isinstance(hook, LoggerHook)]
        self._tracked: list[str] = []

    def _back_ends(self, kind: str) -> dict[str, Any]:
        return {name: backend for name, backend in back_ends.of(self._runner.visualizer).items()
                if f'{kind}VisBackend' in class_names(backend)}

    def _below_launch(self, path: str) -> Path | None:
        """What follows the timestamp in a path that the user has left to MMEngine."""
        folder, given = Path(self._runner.log_dir).absolute(), Path(path).absolute()
        return given.relative_to(folder) if folder in given.parents else None

    def _places(self, path: str, json: bool = False) -> tuple[Path, Places]:
        """The record's place for what stock would write to `path`, and where launches had it."""
        rest, given = self._below_launch(path), Path(path).absolute()
        if rest is not None:
            return self.run.work_dir / self.record.name / rest, lambda work_dir: (
                launch / rest for launch in _folders(work_dir))
        fixed = files.relative(given, self.run.work_dir)
        if not json:
            return given, lambda work_dir: [work_dir / fixed]
        # That file mixes all launches of all runs. LoggerHook has one for each beside it.
        return given, lambda work_dir: ((work_dir / fixed).with_name(f'{launch.name}.json')
                                        for launch in _folders(work_dir))

    def launch_of(self, meta: dict[str, Any], work_dir: Path) -> float | None:
        timestamp = str(meta.get('experiment_name'))[-len(self._runner.timestamp):]
        began = timestamp_in(timestamp)
        if began is None:
            return UNKNOWN_LAUNCH
        return began if os.path.isdir(work_dir / timestamp) else None

    def open_logs(self) -> None:
        for name, backend in self._back_ends('Local').items():
            stock = back_ends.scalar_file(backend)
            path = self.keep_json(name, *self._places(stock, json=True))
            for each in ('scalars.json', *(hook.json_log_path for hook in self._loggers)):
                if self._below_launch(stock):  # any other folder may be shared with other runs
                    self.link_stock_path(Path(stock).absolute().with_name(each), path)
            back_ends.set_scalar_file(self.run.patches, backend, str(path))
            self.run.patches.wrap(backend, 'add_scalars', self._add_scalars_once)
        for name, backend in self._back_ends('Tensorboard').items():
            if not is_url(back_ends.folder(backend)):
                self.keep_events(name, backend.experiment, *self._places(back_ends.folder(backend)))

    def _add_scalars_once(self, add_scalars: Callable[..., None], scalar_dict: Any, step: int = 0,
                          file_path: str | None = None, **more: Any) -> None:
        """LoggerHook has each row written to a second file, named after the launch."""
        again = any(file_path == hook.json_log_path for hook in self._loggers)
        add_scalars(scalar_dict, step, None if again else file_path, **more)

    def moment_of_row(self, row: dict[str, Any]) -> Moment | None:
        step = row.get('step')
        if not isinstance(step, int):
            return None
        if 'iter' in row:
            return step, 0
        return self._validation_moment(step) if row.keys() & {'time', 'val/time'} else (step, 0)

    def moment_of_scalar(self, tag: str, step: int, validation: bool) -> Moment | None:
        if tag in ('time', 'data_time'):  # training and validation share these
            return None
        return self._validation_moment(step) if validation else (step, 0)

    def _validation_moment(self, step: int) -> Moment:
        if not any(hook.log_metric_by_epoch for hook in self._loggers):
            return step, 1
        return (step * len(self.run.loader), 1) if self.run.by_epoch else SOME_VALIDATION

    def scored_validations(self) -> list[validations.Validation]:
        return validations.read(self.run.work_dir)

    def as_sent(self, row: dict[str, Any], last_iteration: int) -> SentRow | None:
        moment, values = self.moment_of_row(row), numbers_in(row)
        if moment is None:
            return None
        exact = 'iter' in row or (moment[1] and moment != SOME_VALIDATION)
        return SentRow(moment[0] if exact else last_iteration, int(values.pop('step')), values,
                       is_training='iter' in row, is_guess=not exact)

    def open_trackers(self) -> None:
        for kind, tracker, start in (('Wandb', WandbRun, self._start_wandb),
                                     ('MLflow', MlflowRun, self._start_mlflow),
                                     ('ClearML', ClearmlTask, self._start_clearml)):
            for name, backend in self._back_ends(kind).items():
                module = key = kind.lower()
                if kind == 'MLflow':
                    key += f' {back_ends.mlflow_settings(backend)[1] or "Default"}'
                each = tracker(self.run, importlib.import_module(module), self.record.trackers, key)
                self._tracked.append(name)
                if not self.start_tracker(each, functools.partial(start, each, backend)):
                    del back_ends.of(self._runner.visualizer)[name]

    def _start_clearml(self, tracker: Any, backend: Any) -> None:
        tracker.open(back_ends.clearml_arguments(backend),
                     functools.partial(back_ends.start_clearml, backend, config=self._runner.cfg),
                     back_ends.source_file(backend) if back_ends.is_started(backend) else None)

    def _start_wandb(self, tracker: Any, backend: Any) -> None:
        arguments = back_ends.wandb_arguments(backend)
        tracker.open(arguments, functools.partial(back_ends.start_wandb, backend,
                                                  config=self._runner.cfg),
                     arguments['dir'] if back_ends.is_started(backend) else None)
        tracker.intercept(backend, back_ends.WANDB_MODULE)
        if '*' not in back_ends.wandb_metrics(backend):
            tracker.plot_by_iteration()

    def _start_mlflow(self, tracker: Any, backend: Any) -> None:
        uri, _, params = back_ends.mlflow_settings(backend)
        folder, store = back_ends.folder(backend), None
        if uri is None and self._below_launch(folder):  # stock makes a store for each launch
            # A store knows its own path, so a copy of one would put artifacts into the original.
            store = str(self.run.work_dir / f'mlruns{self.records.copy}')
            follow_move(Path(store))
        if back_ends.is_started(backend):
            tracker.attempt(lambda: tracker.replace_stray(self._launched(), store and folder))
        tracker.open(functools.partial(back_ends.start_mlflow, backend, store))
        tracker.intercept(backend, back_ends.MLFLOW_MODULE)
        tracker.log_params(params)
        if self._runner.cfg:
            backend.add_config(self._runner.cfg)

    def _launched(self) -> float:
        """A time after the runner's constructor began, and before it opened its trackers.

        A script may open its own run within the timestamp's second. The log folder was filled
        later, but its time is by the file server's clock.
        """
        second = time.mktime(time.strptime(self._runner.timestamp, '%Y%m%d_%H%M%S'))
        return min(max(os.path.getmtime(self._runner.log_dir), second), second + 1)

    def closers(self) -> dict[str, Callable[[], Any]]:
        return {name: backend.close
                for name, backend in back_ends.of(self._runner.visualizer).items()
                if name not in self._tracked and back_ends.is_started(backend)}
