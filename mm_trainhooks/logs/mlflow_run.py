"""One MLflow run for all launches."""
from __future__ import annotations

import os
import shutil
import time
from pathlib import Path
from typing import Any, Callable, Mapping

from ..base import files
from . import internals
from .sent_rows import IsHeld, SentRow
from .tracker import Tracker

_ID_VARIABLE = 'MLFLOW_RUN_ID'


def follow_move(store: Path) -> None:
    """A file store notes where artifacts go as absolute paths, which stay behind when it moves."""
    import yaml  # type: ignore[import-untyped]

    for pattern, key, below in (('*/meta.yaml', 'artifact_location', ''),
                                ('*/*/meta.yaml', 'artifact_uri', 'artifacts')):
        for path in store.glob(pattern):
            meta, folder = yaml.safe_load(path.read_bytes()) or {}, path.parent / below
            noted = str(meta.get(key))
            # Any other ending is that of the user's `artifact_location`.
            if noted.endswith(f'/{folder.relative_to(store.parent)}') and noted != folder.as_uri():
                files.write_text(path, yaml.safe_dump({**meta, key: folder.as_uri()}), durable=True)


class MlflowRun(Tracker):
    name = 'MLflow'

    def open(self, init: Callable[[], None]) -> None:
        """`init` has the stack choose the store and the experiment. An open run is kept."""
        mlflow, known = self._module, self._ids.get(self._key)
        free = mlflow.active_run() is None and not os.environ.get(_ID_VARIABLE)
        if not (free and known and self.attempt(lambda: self._reopen(init, known))):
            self._start(init)
        self._client, self._id = mlflow.tracking.MlflowClient(), mlflow.active_run().info.run_id
        self._is_ours = free or self._id == known
        if self._is_ours:
            self._ids[self._key] = self._id

    def _start(self, init: Callable[[], None]) -> None:
        init()
        if self._module.active_run() is None:
            self._module.start_run()

    def _reopen(self, init: Callable[[], None], run_id: str) -> None:
        os.environ[_ID_VARIABLE] = run_id  # `init` may start the run, by setting a tag
        try:
            self._start(init)
        finally:
            os.environ.pop(_ID_VARIABLE, None)

    def replace_stray(self, launched: float, store: str | None) -> None:
        """MMEngine opens a run before it builds any hook. Delete it, unless it can be the one.

        One from before the `launched` runner, or with metrics, is the user's. `store` is the
        folder of a store that MMEngine has made for this launch alone.
        """
        mlflow, known = self._module, self._ids.get(self._key)
        current = mlflow.active_run()
        if current is None or current.info.run_id == known or (
                current.info.start_time < int(launched * 1000)):
            return
        stray, client = current.info.run_id, mlflow.tracking.MlflowClient()
        if not all(name.startswith('system/') for name in client.get_run(stray).data.metrics):
            return
        if known is None and store is None:
            self._ids[self._key] = stray
            return
        mlflow.end_run('KILLED')
        if store is not None:
            shutil.rmtree(Path(store, current.info.experiment_id), ignore_errors=True)
            return

        def delete() -> None:
            try:
                client.delete_run(stray)
            except mlflow.exceptions.MlflowException:  # the permission EDIT is not enough
                client.set_tag(stray, 'mlflow.runName', f'unused (see {known})')

        self.sender.send(delete)

    def _look(self) -> IsHeld | None:
        latest = {metric.key: metric
                  for metric in self._client.get_run(self._id).data.to_proto().metrics}

        def is_held(row: SentRow) -> bool:
            if row.step is None:
                return row.matches(lambda name: latest[name].value if name in latest else None)
            return any(latest[name].step >= row.step for name in row.results if name in latest)

        has_curves = not all(name.startswith('system/') for name in latest)
        return is_held if self._is_ours or has_curves else None

    def _replaced(self) -> dict[str, Callable[..., Any]]:
        # These name the run, since MLflow's active one is each thread's own.
        return {'log_metrics': self._log_metrics, 'log_metric': self._log_metric,
                'log_params': self.log_params, 'log_text': self._sender('log_text'),
                'log_image': self._sender('log_image')}

    def _sender(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: self.sender.send(
            lambda: getattr(self._client, name)(self._id, *args, **kwargs))

    def _log_metric(self, key: str, value: Any, step: int | None = None, **more: Any) -> None:
        self._log_metrics({key: value}, step, **more)

    def _log_metrics(self, metrics: Mapping[str, Any], step: int | None = None,
                     **more: Any) -> None:
        row, now = dict(metrics), more.get('timestamp') or int(time.time() * 1000)

        def log() -> None:
            if not self._is_repeat(row, step or 0):
                self._write(row, step or 0, now, more.get('run_id'))

        self.sender.send(log)

    def _write(self, values: Mapping[str, Any], step: int, timestamp: int | None = None,
               run_id: str | None = None) -> None:
        self._client.log_batch(run_id or self._id, metrics=[
            self._module.entities.Metric(key, float(value), timestamp or int(time.time() * 1000),
                                         step) for key, value in values.items()])

    def log_params(self, params: Mapping[str, Any], **more: Any) -> None:
        """MLflow refuses all of them if one has changed, as `resume` does. The first one stays."""
        given = dict(params)

        def log() -> None:
            logged = self._client.get_run(self._id).data.params
            self._client.log_batch(self._id, params=[
                self._module.entities.Param(key, str(value))
                for key, value in given.items() if key not in logged])

        self.sender.send(log)

    def suspend(self) -> None:
        self._leave('SCHEDULED')

    def fail(self) -> None:
        self._leave('FAILED')

    def _leave(self, status: str) -> None:
        internals.keep_mlflow_status_at_exit(self._module)
        self.sender.send(lambda: self._client.set_terminated(self._id, status))
