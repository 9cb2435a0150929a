"""Reads a user's code for signs that it needs a score, or needs to run in the trainer.

All ranks have to decide alike and beforehand, so they cannot wait to see what the code does.
"""
from __future__ import annotations

import dis
import inspect
import sysconfig
import types
from collections import deque
from typing import Any, Callable, Iterable, Iterator

from ..base import known_classes as known
from ..base.attributes import ATOMS, fields_of, package_of
from .objects import reachable

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ('stdlib', 'purelib', 'platlib')})
_NOT_THE_USERS = {*known.STACK_PACKAGES, 'torch'}
_MOST_HELPERS = 200
_MOST_FUNCTIONS = 500
_SAME_FOR_ALL = ('__init__', 'before_run', 'before_train')
_AFTER_THE_LAST_SCORE = ('after_train', 'after_run')
# What a forked process sends through these never arrives.
_REPORTING = {'wandb', 'mlflow', 'clearml', 'neptune', 'SummaryWriter', 'add_datasample',
              'add_scalar', 'add_scalars', 'add_image', 'add_figure', 'update_scalar',
              'update_scalars', 'update_info', 'log_buffer'}
_WRITING = {'open', 'save', 'savez', 'savetxt', 'dump', 'imwrite', 'write', 'write_text',
            'write_bytes', 'tofile', 'put', 'submit', 'apply_async'}
_READING = {'load', 'loadtxt', 'read', 'read_text', 'read_bytes', 'readlines', 'read_csv', 'imread',
            'glob', 'listdir', 'shutil', 'copyfile', 'copy2', 'copytree', 'rename'}
_AFTER_A_METRIC = ('after_val_epoch', 'after_val', 'after_train_epoch', 'before_train_epoch')
_EDITING = {'append', 'extend', 'insert', 'add', 'update', 'setdefault', 'pop', 'clear'}
_ITEM_STORES = ('STORE_SUBSCR', 'DUP_TOP_TWO', 'COPY')  # the last two begin `table[key] += 1`
_STEPS_OF_AN_EDIT = 5

Function = types.FunctionType


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _function(member: Any) -> Function | None:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, (staticmethod, classmethod, types.MethodType)):
        member = member.__func__
    member = inspect.unwrap(member) if inspect.isfunction(member) else None
    return member if inspect.isfunction(member) else None


def _in_a_library(function: Function) -> bool:
    return function.__code__.co_filename.startswith((*_LIBRARIES, '<frozen'))


def called_from(owner: Any, methods: Iterable[str]) -> list[Function]:
    """Returns the functions of a project or a toolbox that these methods of `owner` may run."""
    fields = fields_of(owner)
    helpers = {type(each) for each in reachable(fields.values(), _MOST_HELPERS)
               if type(each) not in ATOMS and package_of(type(each)) not in (
                   'builtins', 'logging', 'numpy', *_NOT_THE_USERS)}
    spaces = [fields, *(vars(base) for base in type(owner).__mro__),
              *(vars(base) for kind in helpers for base in kind.__mro__)]
    found: dict[Function, None] = {}
    waiting = [space[name] for name in methods for space in spaces if name in space]
    while waiting and len(found) < _MOST_FUNCTIONS:
        function = _function(waiting.pop())
        if function is None or function in found:
            continue
        found[function] = None
        used = names([function])
        waiting += [space[name] for name in used for space in spaces if name in space]
        modules = [function.__globals__, *(
            vars(function.__globals__[name]) for name in used
            if isinstance(function.__globals__.get(name), types.ModuleType))]
        others = (_function(module.get(name)) for module in modules for name in used)
        waiting += [other for other in others if other and (
            not _in_a_library(other) or package_of(other) == package_of(function))
            and package_of(other) not in _NOT_THE_USERS]
    return [function for function in found if package_of(function) not in _NOT_THE_USERS]


def of_hook(hook: Any) -> list[Function]:
    """Returns what a hook may run while a score is pending."""
    return called_from(hook, [
        name for name in dir(type(hook)) if name.startswith(('before_', 'after_'))
        and name not in (*_SAME_FOR_ALL, *_AFTER_THE_LAST_SCORE) and '_test' not in name])


def of_class(kind: type) -> list[Function]:
    """Returns the methods that a project or a toolbox defines."""
    functions = (_function(member) for base in kind.__mro__
                 if package_of(base) not in _NOT_THE_USERS for member in vars(base).values())
    return [function for function in functions if function]


def names(functions: Iterable[Function]) -> set[str]:
    """Returns the names of the attributes, globals and modules that they use."""
    return {name for function in functions for code in _codes(function.__code__)
            for name in code.co_names}


def literals(functions: Iterable[Function]) -> set[str]:
    return {constant for function in functions for code in _codes(function.__code__)
            for constant in code.co_consts if isinstance(constant, str)}


def any_use(functions: Iterable[Function], attributes: set[str],
            counts: Callable[[dis.Instruction, dis.Instruction], bool]) -> bool:
    """Whether they load one of the attributes, such that `counts` the next two instructions."""
    for code in (code for function in functions for code in _codes(function.__code__)):
        if attributes.intersection(code.co_names):
            steps = [step for step in dis.get_instructions(code)
                     if step.opname not in ('EXTENDED_ARG', 'PUSH_NULL')]
            if any(step.opname in ('LOAD_ATTR', 'LOAD_METHOD') and step.argval in attributes
                   and counts(following, after)
                   for step, following, after in zip(steps, steps[1:], steps[2:] + steps[-1:])):
                return True
    return False


def uses_arguments_after(method: Any, first: int) -> bool:
    """Whether a method reads any of its arguments but the first few, `self` included."""
    function = _function(inspect.unwrap(method))
    if function is None:
        return True
    code = function.__code__
    arguments = set(list(inspect.signature(function).parameters)[min(first, code.co_argcount):])
    loaded = {name for step in dis.get_instructions(code) if 'LOAD_FAST' in step.opname
              for name in (step.argval if isinstance(step.argval, tuple) else [step.argval])}
    return bool(arguments & {*loaded, *code.co_cellvars}) or 'locals' in code.co_names


def reports_by_itself(owner: Any, method: str) -> str | None:
    """Names a logger or a tracker that the method uses."""
    return min(names(called_from(owner, [method])) & _REPORTING, default=None)


def changed_global(owner: Any, method: str) -> str | None:
    """Names a global variable that the method assigns, or a global container that it edits."""
    for function in called_from(owner, [method]):
        for code in _codes(function.__code__):
            steps = list(dis.get_instructions(code))
            for place, step in enumerate(steps):
                is_container = step.opname == 'LOAD_GLOBAL' and isinstance(
                    function.__globals__.get(step.argval), (list, dict, set, deque))
                if step.opname == 'STORE_GLOBAL' or (
                        is_container and _edits(steps[place + 1:place + _STEPS_OF_AN_EDIT])):
                    return step.argval
    return None


def _edits(steps: list[dis.Instruction]) -> bool:
    """Whether the instructions after the load of a container store an item or call an edit."""
    for step in steps:
        if step.opname in _ITEM_STORES or (
                step.opname in ('LOAD_ATTR', 'LOAD_METHOD') and step.argval in _EDITING):
            return True
        if step.opname.startswith(('STORE_', 'POP_', 'RETURN_')):  # the statement has ended
            break
    return False


def may_write_files(owner: Any, method: str) -> bool:
    return bool(names(called_from(owner, [method])) & _WRITING)


def may_read_result_files(hook: Any) -> bool:
    used = names(called_from(hook, _AFTER_A_METRIC))
    return bool(used & _READING) or {'open', 'loads'} <= used


def holds_any(hook: Any, wanted: Iterable[Any]) -> bool:
    held = set(map(id, reachable(fields_of(hook).values(), _MOST_HELPERS)))
    return not held.isdisjoint(map(id, wanted))


def mentions_the_best_file(functions: list[Function]) -> bool:
    return (any(name.startswith('best_ckpt') for name in names(functions))
            or any(text.lstrip('/*').startswith('best_') for text in literals(functions)))
