"""What the methods of a class do with its attributes, read from their bytecode."""
from __future__ import annotations

import dis
import functools
import inspect
import types
from collections import defaultdict
from typing import Any, Iterator, NamedTuple

from .attributes import is_the_stacks, once_for_each_class, package_of

_SET_UP = ('__init__', 'before_run', 'before_train')
_CALLED_EACH_TIME = ('before_', 'after_', 'forward')
_AUGMENTED = ('ROT_TWO', 'SWAP')  # what comes before the store in `self.x += 1`
_TESTS = ('JUMP', 'TO_BOOL', 'UNARY_NOT')


class Code(NamedTuple):
    names: frozenset[str]  # of all attributes and globals that it uses
    literals: frozenset[str]
    assigned: frozenset[str]  # the attributes of `self` that it assigns
    reassigned: frozenset[str]  # those that it assigns after the set-up
    always_assigned: frozenset[str]  # by a stage or a forward pass, before any branch
    assigned_first: frozenset[str]  # by those, before they read it
    tested: frozenset[str]  # as in `if self.x is None` and `hasattr(self, 'x')`
    unread: frozenset[str]  # the stages that assign these do not read them
    counted: frozenset[str]  # as in `self.x += 1`
    compared: frozenset[str]  # with `==` or `!=`


def _constants(value: Any) -> Iterator[Any]:
    yield value
    inner = value.co_consts if isinstance(value, types.CodeType) else value
    for item in inner if type(inner) in (tuple, frozenset, list) else ():
        yield from _constants(item)


def _functions(bases: tuple[type, ...]) -> Iterator[types.FunctionType]:
    for member in (member for base in bases for member in vars(base).values()):
        if type(member) in (staticmethod, classmethod, property):
            member = member.fget if type(member) is property else member.__func__
        if inspect.isfunction(member):
            yield from filter(inspect.isfunction, {member, inspect.unwrap(member)})


@functools.lru_cache(maxsize=None)  # most hooks have the same bases from the stack
def _read(bases: tuple[type, ...]) -> Code:
    constants = list(_constants([(each.__code__, each.__defaults__) for each in _functions(bases)]))
    literals = {each for each in constants if type(each) is str}
    names: set[str] = set()
    always, first, counted, compared, tested = set(), set(), set(), set(), set(literals)
    stores: dict[str, set[str]] = defaultdict(set)  # by method, as are the loads
    loads: dict[str, set[str]] = defaultdict(set)
    for code in (each for each in constants if isinstance(each, types.CodeType)):
        steps, branched = list(dis.get_instructions(code)), False
        names.update(code.co_names)
        for before, step, following, after in zip(steps[:1] + steps, steps, steps[1:],
                                                  steps[2:] + steps[-1:]):
            branched |= 'JUMP' in step.opname
            if following.opname == 'STORE_ATTR' and (
                    'self' in step.argrepr or step.opname in _AUGMENTED):
                stores[code.co_name].add(following.argval)
                if step.opname in _AUGMENTED or before.argrepr == '+' or 'ADD' in before.opname:
                    counted.add(following.argval)
                if code.co_name.startswith(_CALLED_EACH_TIME) and (
                        following.argval not in loads[code.co_name]):
                    first.add(following.argval)
                    always.update([following.argval] * (not branched))
            elif step.opname in ('LOAD_ATTR', 'LOAD_METHOD', 'LOAD_CONST'):
                loads[code.co_name].add(str(step.argval))
                if following.argrepr == 'None' or any(word in following.opname for word in _TESTS):
                    tested.add(str(step.argval))
                if any(each.opname == 'COMPARE_OP' and each.argval in ('==', '!=')
                       for each in (following, after)):
                    compared.add(str(step.argval))
    later = {method: each for method, each in stores.items() if method not in _SET_UP}
    reassigned = set().union(*later.values())
    guards = set().union(*(each & _reached(method, loads) if method.startswith(_CALLED_EACH_TIME)
                           else each for method, each in later.items()))
    return Code(*map(frozenset, (names, literals, set().union(*stores.values()), reassigned,
                                 always & reassigned, first, tested, reassigned - guards, counted,
                                 compared)))


def _reached(method: str, loads: dict[str, set[str]]) -> set[str]:
    """The names that a method reads, also through the methods that it calls."""
    found: set[str] = set()
    waiting = [method]
    while waiting:
        new = loads.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


@once_for_each_class
def stock_code(kind: Any) -> Code:
    """Reads the bases that the stack defines."""
    return _read(tuple(base for base in kind.__mro__ if is_the_stacks(base)))


@once_for_each_class
def own_code(kind: Any) -> Code:
    """Reads the class and the bases that a project or a toolbox defines."""
    return _read(tuple(base for base in kind.__mro__ if not is_the_stacks(base)
                       and package_of(base) not in ('torch', 'builtins')))
