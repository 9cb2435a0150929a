"""Describes all that goes into a numba function's machine code.

numba compiles in the functions that it calls and the values of its globals, but its own cache
looks only at the date of one file, and would run old code after an edit elsewhere.
"""
from __future__ import annotations

import dis
import hashlib
import sys
import weakref
from types import CodeType, ModuleType
from typing import Any, Iterator

import llvmlite
import numba
import numpy as np
from numba.extending import is_jitted

# What numba implements by itself, so that a name and the versions say all.
_BUILT_IN = {'numba', 'numpy', 'math', 'cmath', 'operator', '_operator', 'random', 'builtins'}
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...), np.dtype,
              numba.types.Type)
_SETTINGS = ('OPT', 'BOUNDSCHECK', 'LOOP_VECTORIZE', 'SLP_VECTORIZE', 'USING_SVML',
             'DEBUGINFO_DEFAULT')

_LAYOUT = 2  # entries of layout 1 may share a symbol, or lack that of a recursive call
# For each function and each of its signatures: what the code in this process was made from.
_made_from: weakref.WeakKeyDictionary[Any, dict[Any, str]] = weakref.WeakKeyDictionary()


class OpaqueError(Exception):
    """The function's code is not known to be safe in another process."""


def note_compilation(function: Any, arguments: tuple[Any, ...]) -> None:
    """Call this before `function` is compiled or loaded for these types of arguments."""
    _made_from.setdefault(function, {})[arguments] = _digest(_describe_function(function, ()))


def _digest(facts: Any) -> str:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).hexdigest()


def of(function: Any, signature: Any) -> str:
    if ' at 0x' in str(signature):
        raise OpaqueError  # an argument is itself a function
    facts = (_LAYOUT, sys.version, numba.__version__, llvmlite.__version__, np.__version__,
             [str(getattr(numba.config, name, None)) for name in _SETTINGS],
             function.targetctx.codegen().magic_tuple(),  # the CPU, which differs between nodes
             str(signature), _describe_function(function, ()))
    return _digest(facts)


def _describe(value: Any, above: tuple[Any, ...]) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return str(value.dtype), value.shape, value.strides, hashlib.sha256(
            value.tobytes()).hexdigest()
    if isinstance(value, _CONSTANTS):
        return repr(value)
    if isinstance(value, tuple):
        return getattr(value, '_fields', ()), [_describe(item, above) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(ascii(_describe(item, above)) for item in value)
    if isinstance(value, CodeType):
        if 'objmode' in value.co_names:
            raise OpaqueError  # such a block calls back into objects of this process
        return (value.co_code, value.co_names, value.co_varnames, value.co_argcount,
                getattr(value, 'co_exceptiontable', None), _describe(value.co_consts, above))
    if is_jitted(value):
        return _describe_callee(value, above)
    if isinstance(value, np.ufunc) or _is_built_in(value):
        return getattr(value, '__module__', None), value.__name__
    raise OpaqueError


def _is_built_in(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, '__module__', None)
    return hasattr(value, '__name__') and str(home).partition('.')[0] in _BUILT_IN


def _describe_callee(function: Any, above: tuple[Any, ...]) -> str:
    """Its caller gets the code that it has already, which may be older than its globals."""
    digest, made_from = _digest(_describe_function(function, above)), _made_from.get(function, {})
    if any(made_from.get(arguments) != digest for arguments in function.overloads):
        raise OpaqueError
    return digest


def _describe_function(function: Any, above: tuple[Any, ...]) -> Any:
    # A recursive call is linked only in the process that compiled it, and so is a thread pool.
    if function in above or function.targetoptions.get('parallel'):
        raise OpaqueError
    source, above = function.py_func, (*above, function)
    return source.__module__, source.__qualname__, _describe((
        source.__code__, source.__defaults__,
        *(tuple(sorted(options.items())) for options in (
            source.__kwdefaults__ or {}, function.targetoptions, function.locals)),
        # One that was given signatures converts its arguments to them.
        str(function.signatures) if not function._can_compile else None,
        tuple(cell.cell_contents for cell in source.__closure__ or ()),
        tuple(_globals_read(source.__code__, source.__globals__))), above)


def _globals_read(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """For `ops.box.area`, where `ops` is a project's module, it is `area` that counts."""
    read: list[Any] = []
    in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == 'LOAD_GLOBAL':
            read.append(namespace.get(instruction.argval))
            in_chain = True
        elif (in_chain and instruction.opname in ('LOAD_ATTR', 'LOAD_METHOD')
              and isinstance(read[-1], ModuleType) and not _is_built_in(read[-1])):
            read[-1] = getattr(read[-1], instruction.argval)
        elif instruction.opname != 'EXTENDED_ARG':
            in_chain = False
    yield from read
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant, namespace)
