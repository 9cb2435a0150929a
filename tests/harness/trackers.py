"""The real clients of the trackers, kept on this machine and with telemetry off."""
import json
import os
import signal
import struct
import threading
from pathlib import Path

import pytest

from mm_trainhooks.base.process import descendants, has_ended

from .curves import json_path, rows
from .jobs import wait_for
from .options import STACK

LOSS, SCORE = ('loss', 'toy/accuracy') if STACK == 'engine' else ('train/loss', 'val/accuracy')
_BLOCK, _FILE_HEAD, _CHUNK_HEAD = 32768, 7, struct.Struct('<4xHB')
_WHOLE, _LAST = 1, 4


def local_settings(folder):
    """Environment variables."""
    return dict(MLFLOW_DISABLE_TELEMETRY='true', DO_NOT_TRACK='true',
                MLFLOW_ALLOW_FILE_STORE='true', MLFLOW_TRACKING_URI=(folder / 'store').as_uri(),
                WANDB_MODE='offline', WANDB_ERROR_REPORTING='false', WANDB_SILENT='true',
                WANDB_DISABLE_GIT='true', WANDB_X_DISABLE_STATS='true',
                WANDB_X_DISABLE_META='true', WANDB_BASE_URL='http://127.0.0.1:9',
                CLEARML_CACHE_DIR=str(folder / 'cache'), HOME=str(folder),
                **{f'WANDB_{name}DIR': str(folder)
                   for name in ('', 'CONFIG_', 'DATA_', 'CACHE_', 'ARTIFACT_')})


def logged(job, name='loss', record='run'):
    """The values in the job's JSON log, as a tracker should have them."""
    return [pytest.approx(row[name], abs=1e-5) for row in rows(json_path(job.work_dir, record))
            if name in row]


def losses(job):
    return [(4 * number, loss) for number, loss in enumerate(logged(job), 1)]


def scores(job):
    return logged(job, SCORE if STACK == 'engine' else 'accuracy')


def _wait_until_sent():
    for thread in threading.enumerate():
        if thread.name in ('mm_trainhooks-MLflow', 'mm_trainhooks-W&B', 'mm_trainhooks-ClearML'):
            assert thread._target.__self__.wait(60)


def terminate_every_process(runner, helpers_get=signal.SIGTERM):
    """As Slurm does. W&B's helper has a session of its own, and exits at once."""
    _wait_until_sent()
    helpers = [pid for pid in descendants(os.getpid())
               if 'wandb-core' in Path(f'/proc/{pid}/comm').read_text()]
    for pid in (*descendants(os.getpid()), os.getpid()):
        os.kill(pid, helpers_get if pid in helpers else signal.SIGTERM)
    wait_for(lambda: all(map(has_ended, helpers)))


def once_sent(then):
    """An action that waits until the trackers' clients have all rows, and then sends a signal."""
    def action(runner):
        _wait_until_sent()
        os.kill(os.getpid(), then)
    return action


def wandb_records(path):
    """Of an offline run's `.wandb` file, which is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), _FILE_HEAD, b''
    while True:
        if _BLOCK - at % _BLOCK < _CHUNK_HEAD.size:
            at += _BLOCK - at % _BLOCK
        if at + _CHUNK_HEAD.size > len(data):
            return
        length, kind = _CHUNK_HEAD.unpack_from(data, at)
        at += _CHUNK_HEAD.size + length
        record += data[at - length:at]
        if kind in (_WHOLE, _LAST) and at <= len(data):
            yield Record.FromString(record)
            record = b''


def wandb_rows(path):
    return [{item.key or '.'.join(item.nested_key): json.loads(item.value_json)
             for item in record.history.item}
            for record in wandb_records(path) if record.HasField('history')]


def hang_mlflow(runner):
    """Every call reads the run's meta.yaml, and nobody will ever write to this pipe."""
    import mlflow

    info = mlflow.active_run().info
    path = Path(runner.work_dir).parent / 'store' / info.experiment_id / info.run_id / 'meta.yaml'
    os.mkfifo(path.with_name('pipe'))
    os.replace(path.with_name('pipe'), path)


def hang_wandb(runner):
    """Freezes the process that this job's W&B client has started, and notes its id."""
    children = [pid for path in Path('/proc/self/task').glob('*/children')
                for pid in path.read_text().split()]
    core, = (pid for pid in children if 'wandb-core' in Path(f'/proc/{pid}/comm').read_text())
    Path(runner.work_dir, 'frozen').write_text(core)
    os.kill(int(core), signal.SIGSTOP)
