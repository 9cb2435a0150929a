"""torchrun and `torch.distributed.launch`, as a rank and `mm-trainhooks run` see them."""
from __future__ import annotations

import os
import re
import signal

from ..base.arguments import describe_duration
from ..base.process import Process, ancestry, send

TIMEOUT_VARIABLE = 'TORCH_ELASTIC_SHUTDOWN_TIMEOUT'
LONG_TIMEOUT_SECONDS = 600  # the scheduler's own grace time usually ends before this
_STOCK_TIMEOUT_SECONDS = 30
_NAMES = {'torchrun', 'torch.distributed.run', 'torch.distributed.launch'}


def _agent() -> Process | None:
    """The torchrun that started this rank, perhaps through a script."""
    if 'TORCHELASTIC_RUN_ID' not in os.environ:
        return None
    return next((each for each in ancestry(os.getppid())
                 if _NAMES.intersection(map(os.path.basename, each.strings('cmdline')))), None)


def _restarts_left() -> int:
    return (int(os.environ.get('TORCHELASTIC_MAX_RESTARTS', 0))
            - int(os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)))


def prevent_restart() -> None:
    """Ends torchrun if it would take this rank's exit for a crash. Call it after the save.

    On torch 1.9.0 it restarts three times by default. It passes the signal on to its ranks, which
    ignore it by now.
    """
    agent = _agent() if _restarts_left() and os.environ.get('LOCAL_RANK') == '0' else None
    if agent:
        send([agent], signal.SIGTERM)


def describe() -> list[str]:
    """Says how long torchrun waits for a save, and how to get more time."""
    agent = _agent()
    if agent is None:
        return []
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.launcher.api import LaunchConfig

    if not hasattr(api, 'SignalException'):  # torch 1.9 has no such limit
        return []
    seconds, advice = _STOCK_TIMEOUT_SECONDS, (
        'this version of torch cannot wait longer, so if a step and a save take more, stop the job '
        'with `mm-trainhooks stop`, `time_limit` or a signal to `mm-trainhooks run`')
    if hasattr(LaunchConfig, 'shutdown_timeout'):
        flag = re.search(r'--shutdown[-_]timeout[= ](\d+)', ' '.join(agent.strings('cmdline')))
        seconds = int(flag[1] if flag else os.environ.get(TIMEOUT_VARIABLE, seconds))
        advice = f'for more time, set {"--shutdown-timeout" if flag else TIMEOUT_VARIABLE}'
    return [f'has {describe_duration(seconds)} to save once torchrun gets SIGTERM ({advice})']
