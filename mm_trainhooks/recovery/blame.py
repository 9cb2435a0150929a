"""Whether an error is the fault of the step's batch, so that passing over the step would help."""
from __future__ import annotations

import logging
import re
import traceback
from typing import Any

from ..base.patching import class_names
from ..gradients.use import GradientError
from ..run import UnsupportedError
from ..run.events import Listener
from ..run.probe import PARTS
from ..run.protocol import Run

_MACHINE_CLASSES = {'OSError', 'DistError', 'DistBackendError', 'DistNetworkError'}
_MACHINE_WORDS = re.compile(
    r'by peer|remote process exited|Broken pipe|Socket Timeout|Timed out waiting|/gloo/|NCCL'
    r'|DataLoader worker \(pid|Expected to have finished reduction'
    # A label out of range trips an assert on the device, and is the batch's fault all the same.
    r'|(CUDA|HIP)( driver| runtime)? error:? (?!out of memory|device-side assert|\S*ALLOC_FAILED)'
    r'|CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)')
_STACKS = ('mmengine.', 'mmcv.')


def describe(error: BaseException) -> str:
    text = str(error).strip()
    if 'in DataLoader worker process' in text:
        return text.splitlines()[-1]  # of the worker's traceback
    return f'{type(error).__name__}: {text}'[:1000]


def tell(run: Run, message: str) -> None:
    """A warning of this rank. Both stacks show only errors of ranks other than 0."""
    run.logger.log(logging.WARNING if run.ranks.is_main else logging.ERROR, message)


def is_machine_fault(error: BaseException) -> bool:
    """A peer that is gone, a device, a disk or a dead worker."""
    return bool(_MACHINE_CLASSES & class_names(error)) or (
        isinstance(error, RuntimeError) and _MACHINE_WORDS.search(str(error)) is not None)


def _owners(error: BaseException) -> list[Any]:
    # MMEngine raises a hook's TypeError anew, without the hook's frames.
    return [frame.f_locals.get('self') for each in filter(None, (error, error.__context__))
            for frame, _ in traceback.walk_tb(each.__traceback__)]


def raising_hook(run: Run, error: BaseException) -> Any:
    """The project's own hook that raised in its turn, if one did."""
    hooks = {id(hook) for hook in run.hooks
             if not isinstance(hook, Listener) and not type(hook).__module__.startswith(_STACKS)
             and not class_names(hook) & {'LoggerHook', 'CheckpointHook'}}
    return next((owner for owner in _owners(error) if id(owner) in hooks), None)


def is_steps_fault(run: Run, error: BaseException) -> bool:
    if (not isinstance(error, Exception) or isinstance(error, (GradientError, UnsupportedError))
            or run.step is None or is_machine_fault(error)):
        return False
    # The stack's own hooks log and save, which has nothing to do with the batch.
    return run.phase in ('step', *PARTS) or (run.phase == 'hooks' and (
        raising_hook(run, error) is not None or any(each is run.model for each in _owners(error))))
