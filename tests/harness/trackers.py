"""The real MLflow and W&B clients, kept on this machine: a file store, and offline mode."""
import json
import os
import signal
import struct
from pathlib import Path

_BLOCK, _FILE_HEAD, _CHUNK_HEAD = 32768, 7, struct.Struct('<4xHB')
_WHOLE, _LAST = 1, 4


def local_settings(folder):
    """Environment variables."""
    return dict(MLFLOW_DISABLE_TELEMETRY='true', DO_NOT_TRACK='true',
                MLFLOW_ALLOW_FILE_STORE='true', MLFLOW_TRACKING_URI=(folder / 'store').as_uri(),
                WANDB_MODE='offline', WANDB_ERROR_REPORTING='false', WANDB_SILENT='true',
                WANDB_CONSOLE='off', WANDB_DISABLE_GIT='true', WANDB_X_DISABLE_STATS='true',
                WANDB_X_DISABLE_META='true', WANDB_BASE_URL='http://127.0.0.1:9',
                **{f'WANDB_{name}DIR': str(folder)
                   for name in ('', 'CONFIG_', 'DATA_', 'CACHE_', 'ARTIFACT_')})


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
