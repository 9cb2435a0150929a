"""One MLflow run for all launches."""
from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any, Callable, Mapping

from ..base import files
from . import internals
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
        ours = mlflow.active_run() is None and not os.environ.get(_ID_VARIABLE)
        if ours and known:
            self._reopen(init, known)
        else:
            self._start(init)
        self._client, self._id = mlflow.tracking.MlflowClient(), mlflow.active_run().info.run_id
        if ours:
            self._ids[self._key] = self._id

    def _start(self, init: Callable[[], None]) -> None:
        init()
        if self._module.active_run() is None:
            self._module.start_run()

    def _reopen(self, init: Callable[[], None], run_id: str) -> None:
        os.environ[_ID_VARIABLE] = run_id  # `init` may start the run, by setting a tag
        try:
            return self._start(init)
        except self._module.exceptions.MlflowException:
            if not self._is_gone(run_id):
                raise
        finally:
            os.environ.pop(_ID_VARIABLE, None)
        self._run.warn(f'MLflow no longer has the run {run_id}, so a new one begins here.')
        self._start(init)

    def _is_gone(self, run_id: str) -> bool:
        try:
            return self._module.get_run(run_id).info.lifecycle_stage == 'deleted'
        except self._module.exceptions.MlflowException as error:
            return error.error_code == 'RESOURCE_DOES_NOT_EXIST'

    def replace_stray(self, launched: float, misplaced: bool) -> Any:
        """MMEngine opens a run before it builds any hook. Delete it, unless it can be the one.

        One from before the `launched` runner, or with metrics, is the user's. Returns what went.
        """
        mlflow, known = self._module, self._ids.get(self._key)
        current = mlflow.active_run()
        if current is None or current.info.run_id == known or (
                current.info.start_time < launched * 1000
                or mlflow.get_run(current.info.run_id).data.metrics):
            return None
        if known is None and not misplaced:
            self._ids[self._key] = current.info.run_id
            return None
        mlflow.end_run()
        mlflow.delete_run(current.info.run_id)
        return current

    def _replaced(self) -> dict[str, Callable[..., Any]]:
        # These name the run, since MLflow's active one is each thread's own.
        return {'log_metrics': self._log_metrics, 'log_metric': self._log_metric,
                'log_params': self.log_params, 'log_text': self._sender('log_text'),
                'log_image': self._sender('log_image')}

    def _sender(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: self.courier.send(
            lambda: getattr(self._client, name)(self._id, *args, **kwargs))

    def _log_metric(self, key: str, value: Any, step: int | None = None, **more: Any) -> None:
        self._log_metrics({key: value}, step, **more)

    def _log_metrics(self, metrics: Mapping[str, Any], step: int | None = None,
                     **more: Any) -> None:
        row, now = dict(metrics), int(time.time() * 1000)
        self.courier.send(lambda: self._client.log_batch(more.get('run_id') or self._id, metrics=[
            self._module.entities.Metric(key, float(value), more.get('timestamp') or now, step or 0)
            for key, value in row.items()]))

    def log_params(self, params: Mapping[str, Any], **more: Any) -> None:
        """MLflow refuses all of them if one has changed, as `resume` does. The first one stays."""
        given = dict(params)

        def log() -> None:
            logged = self._client.get_run(self._id).data.params
            self._client.log_batch(self._id, params=[
                self._module.entities.Param(key, str(value))
                for key, value in given.items() if key not in logged])

        self.courier.send(log)

    def suspend(self) -> None:
        self._leave('SCHEDULED')

    def fail(self) -> None:
        self._leave('FAILED')

    def _leave(self, status: str) -> None:
        internals.keep_mlflow_status_at_exit(self._module)
        self.courier.send(lambda: self._client.set_terminated(self._id, status))
