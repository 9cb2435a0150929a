"""numba's cached functions, one file each, named for what was compiled and checked before use.

numba's own files won't do for many ranks: they are numbered through an index that has no lock, so
that two writers can give one signature the code of another, and a torn one raises or crashes.
"""
from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

from numba.core import serialize, sigutils
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

from ...base import files
from . import fingerprint

_CHECK_BYTES = 32
_NUMBERS_A_COMPILATION = 10 ** 6


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _own_user(folder: Path) -> int:
    """Some mounts give all files another owner than their writer."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.fstat(file.fileno()).st_uid
    except OSError:
        return os.geteuid()


def _number_symbols_anew() -> str:
    """Returns the digits with which the numbers of the next functions begin.

    numba tells functions of one name apart by a count that each process starts at 1. Two closures
    of one factory that come from two processes would share a symbol, and both run the first's code.
    """
    prefix = 1 << 64 | int.from_bytes(os.urandom(8), 'little')
    FunctionIdentity._unique_ids = itertools.count(prefix * _NUMBERS_A_COMPILATION)
    return str(prefix)


class _Files(NullCache):
    """A function's cache, as numba calls it. Whatever goes wrong here only costs a compilation."""

    def __init__(self, function: Any, folder: Path) -> None:
        self._function, self._folder = function, folder
        self._prefix = _number_symbols_anew()

    def _path(self, signature: Any) -> Path:
        return self._folder / f'{fingerprint.of(self._function, signature)}.nbc'

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):
            arguments = tuple(sigutils.normalize_signature(signature)[0])
            fingerprint.note_compilation(self._function, arguments)
            path = self._path(signature)
            if path.stat().st_uid not in (os.geteuid(), _own_user(self._folder)):
                return None  # it is code, and somebody else's
            stored = path.read_bytes()
            content = stored[_CHECK_BYTES:]
            if stored[:_CHECK_BYTES] == _checksum(path.name, content):
                context.refresh()
                # Private, as are `_reduce` and `_cache`: the public way has the faults named above.
                result = CompileResult._rebuild(context, *pickle.loads(content))
                if tuple(result.signature.args) == arguments:
                    return result
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.objectmode or result.lifted or result.library.has_dynamic_globals:
            return  # it holds addresses of this process
        with contextlib.suppress(Exception):
            if self._prefix not in result.fndesc.mangled_name:
                return  # this version of numba names its symbols in another way
            path, content = self._path(signature), serialize.dumps(result._reduce())
            self._folder.mkdir(parents=True, exist_ok=True)
            with files.replacing(path, durable=False) as file:
                files.write_all(file, _checksum(path.name, content) + content)


def turn_on(folder: Path) -> None:
    """For every function without a cache of its own, those not yet imported too.

    This changes numba's class, because there is no list of its instances.
    """
    def compile(function: Any, signature: Any) -> Any:
        stock = super(CPUDispatcher, function).compile
        with global_compiler_lock:
            own = function._cache
            if type(own) is not NullCache or str(function.py_func.__module__).startswith('numba.'):
                return stock(signature)
            function._cache = _Files(function, folder)
            try:
                return stock(signature)
            finally:
                function._cache = own

    CPUDispatcher.compile = compile


def prepare_for_forks(folder: Path) -> None:
    """Setting numba up takes longer than loading the code, and forked workers can inherit it."""
    if os.path.isdir(folder):  # or the run has compiled nothing so far, and may never
        with global_compiler_lock:
            cpu_target.typing_context.refresh()
            cpu_target.target_context.refresh()


def turn_off() -> None:
    if 'compile' in vars(CPUDispatcher):
        del CPUDispatcher.compile
