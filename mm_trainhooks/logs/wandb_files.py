"""Reads what earlier launches of an offline W&B run have written. No server can be asked."""
from __future__ import annotations

import contextlib
import glob
import importlib
import json
import os
import re
import struct
from pathlib import Path
from typing import Any, Iterator

# A `.wandb` file is a LevelDB log: blocks of chunks, of which one or several make a record.
_BLOCK_BYTES, _FILE_HEAD_BYTES = 32768, 7
_CHUNK_HEAD = struct.Struct('<4xHB')
_ENDS_A_RECORD = (1, 4)


def earlier_files(run: Any) -> list[Path]:
    """The newest first. Their folders differ from this launch's only by timestamps."""
    own = Path(run.dir).parent
    around = re.sub(r'\d{8}_\d{6}', '[0-9]*', glob.escape(str(own.parent)))
    found = map(Path, glob.glob(os.path.join(around, '*', glob.escape(f'run-{run.id}.wandb'))))
    # `latest-run` is a link.
    return sorted({path.resolve() for path in found if path.parent.resolve() != own.resolve()},
                  key=os.path.getmtime, reverse=True)


def _records(path: Path) -> Iterator[bytes]:
    """Up to where a kill has torn the file."""
    with open(path, 'rb') as file:
        at, record = _FILE_HEAD_BYTES, b''
        for block in iter(lambda: file.read(_BLOCK_BYTES), b''):
            while at + _CHUNK_HEAD.size <= len(block):
                length, kind = _CHUNK_HEAD.unpack_from(block, at)
                at += _CHUNK_HEAD.size + length
                if at > len(block):
                    return
                record += block[at - length:at]
                if kind in _ENDS_A_RECORD:
                    yield record
                    record = b''
            at = 0


def latest_values(path: Path) -> dict[str, Any]:
    """Under each name, the last value that was logged, as W&B's summary has it."""
    record_type = importlib.import_module('wandb.proto.wandb_internal_pb2').Record
    texts: dict[str, str] = {}
    values = {}
    for record in map(record_type.FromString, _records(path)):
        texts.update((item.key or '.'.join(item.nested_key), item.value_json)
                     for item in record.history.item)
    for name, text in texts.items():
        with contextlib.suppress(ValueError):
            values[name] = json.loads(text)
    return values
