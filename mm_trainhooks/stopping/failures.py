"""Finds the first cause of a failed launch. Once a rank is gone, its peers fail too."""
from __future__ import annotations

import contextlib
import json
import re
import time
import uuid
from typing import Any

from ..base import files
from ..base.patching import class_names
from ..base.text import describe_error
from ..data.sample_notes import Loading
from ..gradients.naming import name_samples
from ..run.protocol import Run
from . import status

_PEER_IS_GONE = re.compile(r'Connection (closed|reset) by peer|remote process exited')
_DYING_SECONDS = 0.3
_TRANSPORTS = re.compile(r'/gloo/|NCCL')


def is_lost_peer(run: Run, error: BaseException) -> bool:
    """Whether a collective failed, which is most often the effect of another rank's failure."""
    return run.ranks.size > 1 and isinstance(error, RuntimeError) and bool(
        'DistError' in class_names(error) or _PEER_IS_GONE.search(str(error))
        or _TRANSPORTS.search(str(error)))


def is_dead_worker(error: BaseException) -> bool:
    """torch raises that in whatever the trainer is doing, mostly in an earlier batch's step."""
    return isinstance(error, RuntimeError) and str(error).startswith('DataLoader worker (pid')


def fatal_samples(run: Run, error: BaseException) -> list[Loading]:
    """Returns the samples over which loader workers died, if `error` may come from that."""
    notes = run.batches.notes
    if notes is None or not run.loader.num_workers:
        return []
    if not is_dead_worker(error):
        # Taking an earlier batch from a dying worker fails in many ways, just before it is dead.
        if run.phase != 'data' or not isinstance(error, (OSError, EOFError)):
            return []
        with contextlib.suppress(RuntimeError):  # torch's handler of SIGCHLD
            time.sleep(_DYING_SECONDS)
    return notes.of_dead_workers()


def _describe(run: Run, error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return 'aborted by Ctrl-C'
    return describe_error(error)[:2000] + status.if_disk_is_full(run.work_dir)


def _place(run: Run, error: BaseException) -> str:
    parts = [f'on rank {run.ranks.rank}'] if run.ranks.size > 1 else []
    fatal = fatal_samples(run, error)
    if fatal:
        parts.append(f'while a worker was loading sample {fatal[0].sample} for iteration '
                     f'{fatal[0].iteration}')
    elif run.step is not None:
        parts.append(f'in iteration {run.step.position.advanced().iter}')
        with contextlib.suppress(Exception):  # after a device fault the batch cannot be read
            parts.append(f'samples: {name_samples(run.step)}')
    return f' ({", ".join(parts)})' if parts else ''


class FirstFailure:
    """Every rank must construct this. After that they meet in a file, which needs no live peer.

    A rank writes before its connections close, so whoever creates the file failed first. No
    clocks are compared.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.launch_id = run.ranks.share(uuid.uuid4().hex)
        self._path = status.failure_path(run.work_dir, self.launch_id)

    def clear_earlier_launches(self) -> None:
        for path in self._run.work_dir.glob(status.failure_path(self._run.work_dir, '*').name):
            if path != self._path:
                with contextlib.suppress(OSError):
                    path.unlink()

    def note(self, error: BaseException, verdict: dict[str, Any]) -> dict[str, Any]:
        """This rank fails with `error`. Returns the status fields of the launch's first failure.

        `verdict` has the fields that are to differ from those of a plain failure.
        """
        run = self._run
        text = _describe(run, error)
        own = text + _place(run, error)
        if run.ranks.size == 1:
            return {'state': 'failed', 'reason': own, **verdict}
        if isinstance(error, RuntimeError) and _PEER_IS_GONE.search(text):
            own = f'{status.LOST_RANK}: {status.WHY_LOST}. Rank {run.ranks.rank} saw {text}'
        fields = {'state': 'failed', 'reason': own, **verdict}
        status.note_failure(run.work_dir, self.launch_id, fields)
        first = status.first_failure(run.work_dir, self.launch_id) or fields
        if run.ranks.is_main and not verdict and not first['reason'].startswith(text):
            run.logger.error('The first cause: %s', first['reason'])
        return first

    def amend(self, fields: dict[str, Any]) -> None:
        """Only the rank whose note came first may call."""
        if self._run.ranks.size > 1:
            with contextlib.suppress(OSError):
                files.write_text(self._path, json.dumps(fields))
