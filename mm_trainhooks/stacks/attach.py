"""Gives a runner the hooks that a command asked for, whatever its script did with the config."""
from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Iterator

from ..base.arguments import UsageError
from ..base.patching import class_names
from ..hooks import HangWatchdogHook
from ..launching import hook_list
from ..launching.channel import Order
from ..launching.informant import Informant
from ..launching.startup.sitecustomize import watch_imported
from .registration import SCOPE, adapt, rebuild

_RESUMING = {'AutoResumeHook', 'RecoveryHook'}
_of_the_trial: list[dict[str, Any]] = []


def ask_for(entries: list[dict[str, Any]]) -> None:
    """For a trial, whose runner is yet to be built in this process."""
    _of_the_trial[:] = entries
    watch_imported()


def wanted() -> list[tuple[str, dict[str, Any]]]:
    """Types in the stack's registry, with their arguments."""
    order = Order.received()
    if order is not None:
        return [(f'{SCOPE}.{name}', given) for name, given in hook_list.parse(order.hooks)]
    return [(entry['type'], {key: value for key, value in entry.items() if key != 'type'})
            for entry in _of_the_trial]


def add_hooks(runner: Any, find: Callable[[str], type], base: type) -> None:
    """Just before training. A hook that is already there stays, and takes the given arguments."""
    order = Order.received()
    if order is None:
        _add_wanted(runner, find)
        return
    informant = next((hook for hook in runner.hooks if isinstance(hook, Informant)), None)
    first = informant is None
    if informant is None:
        informant = adapt(Informant, base, __name__)()
        runner.register_hook(informant)
    informant.introduce(order, Path(runner.work_dir or '.').absolute(), runner.logger)
    try:
        if first:
            _add_wanted(runner, find)
    except UsageError as error:
        informant.tell_of(error)
        raise
    informant.tell(resumes=any(class_names(hook) & _RESUMING for hook in runner.hooks),
                   hang_timeout=next((hook.timeout for hook in runner.hooks
                                      if isinstance(hook, HangWatchdogHook)), None))


@contextlib.contextmanager
def telling_of_errors(runner: Any) -> Iterator[None]:
    """Around training. `run` learns of an error that no hook has seen, even if it is caught."""
    try:
        yield
    except Exception as error:
        for hook in runner.hooks:
            if isinstance(hook, Informant):
                hook.tell_of_unseen(error)
        raise


def _add_wanted(runner: Any, find: Callable[[str], type]) -> None:
    for name, arguments in wanted():
        kind = find(name)
        present = next((hook for hook in runner.hooks if isinstance(hook, kind)), None)
        try:
            if present is None:
                runner.register_hook(kind(**arguments))
            elif arguments and not _of_the_trial:
                rebuild(present, kind, arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f'--hooks {kind.__name__}: {error}') from None
