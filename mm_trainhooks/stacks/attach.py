"""Gives a runner the hooks that a command asked for, whatever its script did with the config."""
from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Iterator

from ..base.arguments import UsageError
from ..base.hook_table import HOOKS
from ..base.patching import class_names
from ..hooks.hang_watchdog import HangWatchdogHook
from ..launching import hook_list
from ..launching.channel import Order
from ..launching.client import LauncherClient
from ..launching.startup.sitecustomize import watch_imported
from .registration import SCOPE, adapt, add_recommended, rebuild

_RESUMING = {name for name, row in HOOKS.items() if row.resumes}
_of_the_trial: list[dict[str, Any]] = []


def ask_for(entries: list[dict[str, Any]]) -> None:
    """Notes the hooks of a trial, whose runner is yet to be built in this process."""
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
    client = next((hook for hook in runner.hooks if isinstance(hook, LauncherClient)), None)
    first = client is None
    if client is None:
        client = adapt(LauncherClient, base, __name__)()
        runner.register_hook(client)
    client.introduce(order, Path(runner.work_dir or '.').absolute(), runner.logger)
    try:
        if first:
            _add_wanted(runner, find)
    except UsageError as error:
        client.tell_of(error)
        raise
    add_recommended(runner, find)
    client.tell(resumes=any(class_names(hook) & _RESUMING for hook in runner.hooks),
                   hang_timeout=next((hook.timeout for hook in runner.hooks
                                      if isinstance(hook, HangWatchdogHook)), None))


@contextlib.contextmanager
def telling_of_errors(runner: Any) -> Iterator[None]:
    """Around training. `run` learns of an error that no hook has seen, even if it is caught."""
    try:
        yield
    except Exception as error:
        for hook in runner.hooks:
            if isinstance(hook, LauncherClient):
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
