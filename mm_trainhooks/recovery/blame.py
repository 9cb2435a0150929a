"""Where an error arose, which tells whether skipping the step could avoid it."""
from __future__ import annotations

import logging
import traceback
from typing import Any

from ..base.patching import class_names
from ..run import UnsupportedError
from ..run.events import Listener
from ..run.probe import PARTS
from ..run.protocol import Run
from ..stopping.failures import is_dead_worker

_STACKS = ('mmengine.', 'mmcv.')


def describe(error: BaseException) -> str:
    text = str(error).strip()
    if 'in DataLoader worker process' in text:
        return text.splitlines()[-1]  # of the worker's traceback
    return f'{type(error).__name__}: {text}'[:1000]


def tell(run: Run, message: str) -> None:
    """A warning of this rank. Both stacks show only errors of ranks other than 0."""
    run.logger.log(logging.WARNING if run.ranks.is_main else logging.ERROR, message)


def _owners(error: BaseException) -> list[Any]:
    # MMEngine raises a hook's TypeError anew, without the hook's frames.
    return [frame.f_locals.get('self') for each in filter(None, (error, error.__context__))
            for frame, _ in traceback.walk_tb(each.__traceback__)]


def projects_hooks(run: Run) -> list[Any]:
    """The stack's own hooks log and save, which has nothing to do with the batch."""
    return [hook for hook in run.hooks
            if not isinstance(hook, Listener) and not type(hook).__module__.startswith(_STACKS)
            and not class_names(hook) & {'LoggerHook', 'CheckpointHook'}]


def raising_hook(run: Run, error: BaseException) -> Any:
    """The project's own hook that raised in its turn, if one did."""
    hooks = set(map(id, projects_hooks(run))) if run.phase == 'hooks' else ()
    return next((owner for owner in _owners(error) if id(owner) in hooks), None)


def arose_in_step(run: Run, error: BaseException) -> bool:
    if run.step is None or isinstance(error, UnsupportedError) or is_dead_worker(error):
        return False
    if not isinstance(error, Exception):  # some losses call `sys.exit(1)` on a bad value
        return isinstance(error, SystemExit) and bool(error.code) and run.phase in ('step', *PARTS)
    return run.phase in ('step', *PARTS) or (run.phase == 'hooks' and (
        raising_hook(run, error) is not None or any(each is run.model for each in _owners(error))))
