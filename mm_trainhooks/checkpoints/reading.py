"""Reads checkpoints: checked for damage, to the CPU, and without running their code."""
from __future__ import annotations

import functools
import inspect
import io
import os
import pickle
import pickletools
import zipfile
from pathlib import Path
from typing import IO, Any, BinaryIO

import torch

from ..base import files, torch_internals
from ..base.arguments import is_url
from ..run import ResumeError
from ..run.state import Checkpoint
from .format import ResumeMeta
from .plain import from_plain
from .unpickling import RefusedGlobalError, SkimmingUnpickler, restricted_pickle

TRUST_VARIABLE = 'MM_TRAINHOOKS_TRUST'
_ZIP_MAGIC = b'PK\x03\x04'
_PICKLE_MAGIC = b'\x80'  # torch's format before 1.6
# With a pickle_module of our own, torch's own filter has to be off for that one call.
_OWN_FILTER: dict[str, Any] = (
    {'weights_only': False} if 'weights_only' in inspect.signature(torch.load).parameters else {})


class UnusableCheckpointError(ResumeError):
    """Damaged or incomplete; an older checkpoint may do instead."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f'{self.args[0]} is unusable: {self.reason}'


class UntrustedCheckpointError(ResumeError):
    """Loading would run code of the file's choosing."""


def is_trusted(name: str) -> bool:
    entries = filter(None, os.environ.get(TRUST_VARIABLE, '').split(os.pathsep))
    return not is_url(name) and any(files.is_inside(name, os.path.expanduser(entry))
                                    for entry in entries)


@functools.lru_cache(maxsize=None)
def _torch_heeds_pickle_module() -> bool:
    """Where in doubt, tried and not told from the version: all safety rests on it."""
    if hasattr(torch.serialization, 'get_safe_globals'):  # 2.4 and later
        return True
    file = io.BytesIO()
    torch.save(len, file)
    file.seek(0)
    try:
        torch.load(file, pickle_module=restricted_pickle({}), **_OWN_FILTER)
    except RefusedGlobalError:
        return True
    return False


def load(file: BinaryIO, name: str, safe_globals: dict[str, Any], verify: bool = True) -> Any:
    """What `torch.load` would give. `name` is for messages and for the user's list of trust."""
    try:
        zipped = _is_zip(file)
        if zipped:
            _check_archive(file, verify)
        file.seek(0)
        module = pickle if is_trusted(name) else restricted_pickle(safe_globals)
        if _torch_heeds_pickle_module():
            return torch.load(file, map_location='cpu', pickle_module=module, **_OWN_FILTER)
        return torch_internals.load_with_pickle_module(file, module, zipped)
    except RefusedGlobalError as refused:
        raise UntrustedCheckpointError(
            f'{name} was not loaded, because that would run code: it calls {refused}. If you '
            f'trust the file, set {TRUST_VARIABLE} to its path or its folder.') from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise _unusable(name, error) from error


def _unusable(name: object, error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno not in (None, 22):
        # The file may be fine, and falling back to an older one would throw work away.
        return ResumeError(f'{name} could not be read: {error}')
    if isinstance(error, zipfile.BadZipFile) and 'not a zip' in str(error):
        return UnusableCheckpointError(name, 'it is truncated')
    return UnusableCheckpointError(name, f'it is damaged ({error})')


def _is_zip(file: BinaryIO) -> bool:
    magic = file.read(4)
    if magic != _ZIP_MAGIC and not magic.startswith(_PICKLE_MAGIC):
        raise ValueError('not a torch file' if magic else 'the file is empty')
    return magic == _ZIP_MAGIC


def _check_archive(file: BinaryIO, verify: bool) -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith('/constants.pkl'):
                raise RefusedGlobalError('TorchScript')
            # torch.load checks no CRC. A CRC of 0 means that the writer computed none.
            if verify and member.CRC:
                with archive.open(member) as data:
                    while data.read(1 << 22):
                        pass


def read(path: Path, safe_globals: dict[str, Any], verify: bool = True) -> Checkpoint:
    with open(path, 'rb') as file:
        return with_original_types(load(file, str(path), safe_globals, verify), path)


def with_original_types(checkpoint: Any, name: object) -> Checkpoint:
    if not isinstance(checkpoint, dict):
        raise UnusableCheckpointError(name, f'it holds a {type(checkpoint).__name__}, not a dict')
    stamp = ResumeMeta.of(checkpoint.get('meta'), name)
    return from_plain(checkpoint, stamp.conversions if stamp else ())


def read_meta(path: Path) -> dict[str, Any]:
    """The plain values in `meta`, at a cost that doesn't depend on the rest of the file."""
    try:
        with open(path, 'rb') as file:
            if _is_zip(file):
                with zipfile.ZipFile(file) as archive:
                    name = next(n for n in archive.namelist() if n.endswith('/data.pkl'))
                    with archive.open(name) as data:
                        skimmed = SkimmingUnpickler(_up_to_meta(data)).load()
            else:
                file.seek(0)
                # Before the checkpoint come a magic number, a version and facts about the host.
                skimmed = [SkimmingUnpickler(file).load() for _ in range(4)][-1]
    except Exception as error:
        raise _unusable(path, error) from error
    meta = skimmed.get('meta') if isinstance(skimmed, dict) else None
    return meta if isinstance(meta, dict) else {}


def _up_to_meta(data: IO[bytes]) -> IO[bytes]:
    """Cut the pickle short after its first entry, if that is `meta`, as both stacks write it."""
    depth, first_key = 0, None
    for opcode, argument, _ in pickletools.genops(data):
        if first_key is None and isinstance(argument, str):
            first_key = argument
            if first_key != 'meta' or depth != 1:
                break
        depth += (opcode.name == 'MARK') - (pickletools.markobject in opcode.stack_before)
        if depth == 1 and opcode.name == 'SETITEMS':
            end = data.tell()
            data.seek(0)
            return io.BytesIO(data.read(end) + pickle.SETITEMS + pickle.STOP)
    data.seek(0)
    return data
