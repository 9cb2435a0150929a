"""What the methods of a class do with its attributes, read from their bytecode."""
from __future__ import annotations

import dis
import inspect
import types
from typing import Any, Iterator, NamedTuple

from .attributes import is_the_stacks, once_for_each_class, package_of

_SET_UP = ('__init__', 'before_run', 'before_train')
_CALLED_EACH_TIME = ('before_', 'after_', 'forward')
_TESTS = ('JUMP', 'TO_BOOL', 'UNARY_NOT')


class Code(NamedTuple):
    names: frozenset[str]  # of all attributes and globals that it uses
    literals: frozenset[str]
    assigned: frozenset[str]  # the attributes of `self` that it assigns
    reassigned: frozenset[str]  # those that it assigns after the set-up
    always_assigned: frozenset[str]  # by a stage or a forward pass, before any branch
    tested: frozenset[str]  # as in `if self.x is None` and `hasattr(self, 'x')`


def _constants(value: Any) -> Iterator[Any]:
    yield value
    inner = value.co_consts if isinstance(value, types.CodeType) else value
    for item in inner if type(inner) in (tuple, frozenset, list) else ():
        yield from _constants(item)


def _read(bases: list[type]) -> Code:
    members = (getattr(member, '__func__', member) if type(member) in (staticmethod, classmethod)
               else member for base in bases for member in vars(base).values())
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    constants = list(_constants([(each.__code__, each.__defaults__) for each in functions
                                 if inspect.isfunction(each)]))
    literals = {each for each in constants if type(each) is str}
    codes = [each for each in constants if isinstance(each, types.CodeType)]
    assigned, reassigned, always, tested = set(), set(), set(), set(literals)
    for code in codes:
        steps, branched = list(dis.get_instructions(code)), False
        for step, following in zip(steps, steps[1:]):
            branched |= 'JUMP' in step.opname
            if following.opname == 'STORE_ATTR' and 'self' in step.argrepr:
                assigned.add(following.argval)
                if code.co_name not in _SET_UP:
                    reassigned.add(following.argval)
                    if code.co_name.startswith(_CALLED_EACH_TIME) and not branched:
                        always.add(following.argval)
            elif following.opname == 'STORE_ATTR' and step.opname in ('ROT_TWO', 'SWAP'):
                assigned.add(following.argval)  # `+=`
                reassigned.add(following.argval)
            elif step.opname == 'LOAD_ATTR' and (following.argrepr == 'None' or any(
                    word in following.opname for word in _TESTS)):
                tested.add(step.argval)
    names = {name for code in codes for name in code.co_names}
    return Code(*map(frozenset, (names, literals, assigned, reassigned, always, tested)))


@once_for_each_class
def stock_code(kind: Any) -> Code:
    """Of the bases that the stack defines."""
    return _read([base for base in kind.__mro__ if is_the_stacks(base)])


@once_for_each_class
def own_code(kind: Any) -> Code:
    """Of the class and the bases that a project or a toolbox defines."""
    return _read([base for base in kind.__mro__
                  if not is_the_stacks(base) and package_of(base) not in ('torch', 'builtins')])
