from __future__ import annotations

import functools
import os
from typing import Any, Sequence

from ..base import arguments
from ..logs.resumer import LogResumer
from ..recovery import ledger
from ..recovery.recoverer import Recoverer
from ..recovery.recurrence import Recurrence
from ..resume.numba_cache import NumbaCache
from ..resume.settings import Settings
from ..run.events import Listener
from ..run.protocol import Run
from ..stopping.profile_requests import ProfileOnRequest
from ..stopping.supervisor import Supervisor
from ..validation.summary import ScoreReporter


class AutoResumeHook(Listener):
    """Saves and exits when the job is stopped, and goes on when the same command runs again.

    Args:
        interval: Iterations between polls of a cluster's SDK. Signals act at once.
        out_dir: Where resume checkpoints go; the work dir by default.
        save_every: A duration such as ``'15m'``, an int that counts iterations, or None.
        time_limit: Suspend before the process has run this long.
        keep: How many resume checkpoints to keep.
        exact: Seed every sample and step from its position, for a resume equal to the bit.
        exit_code: Exit status of a suspended job that no cluster will run again.
        carry: Also save what training changed in attributes of modules, hooks and the runner.
        forget: Attributes or classes to leave out of that, as ``'GridMask.l'`` or ``'GridMask'``.
        one_log: Keep one log of scalars, and one tracker run, for all launches of a run.
        numba_cache: Keep what numba compiles for the next launch.
        overlap: Iterations to train past a suspension's save, so that the resume can be checked.
    """

    def __init__(self, interval: int = 50, out_dir: str | os.PathLike[str] | None = None,
                 save_every: str | float | None = '15m', time_limit: str | float | None = None,
                 keep: int = 2, exact: bool = True, exit_code: int = 75,
                 carry: bool = True, forget: str | Sequence[str] | None = (),
                 one_log: bool = True, numba_cache: bool = True, overlap: int = 0) -> None:
        self.interval = arguments.whole_number('interval', interval)
        self.out_dir = None if out_dir is None else arguments.local_folder('out_dir', out_dir)
        self.save_iterations, self.save_seconds, self._remark = arguments.period(
            'save_every', save_every)
        self.time_limit = (None if time_limit is None
                           else arguments.duration('time_limit', time_limit))
        self.keep = arguments.whole_number('keep', keep)
        self.exact = arguments.flag('exact', exact)
        self.exit_code = arguments.whole_number('exit_code', exit_code, least=0, most=255)
        self.carry = arguments.flag('carry', carry)
        self.forget = _names(forget)
        self.one_log = arguments.flag('one_log', one_log)
        self.numba_cache = arguments.flag('numba_cache', numba_cache)
        self.overlap = arguments.whole_number('overlap', overlap, least=0, most=100)

    def on_setup(self, run: Run) -> None:
        if self._remark:
            run.warn(self._remark)
        settings = run.shared(Settings)
        settings.automatic = True
        settings.cluster_interval = self.interval
        settings.folder = self.out_dir or settings.folder
        settings.save_iterations = self.save_iterations
        settings.save_seconds = self.save_seconds
        settings.time_limit = self.time_limit
        settings.keep = self.keep
        settings.exact = self.exact
        settings.exit_code = self.exit_code
        settings.carry, settings.forget = self.carry, self.forget
        settings.one_log = self.one_log
        settings.overlap = self.overlap
        settings.incidents_at = functools.partial(_incidents_at, run)
        run.shared(Supervisor)
        run.shared(ScoreReporter)
        run.shared(ProfileOnRequest)
        run.shared(Recurrence)
        if self.numba_cache:
            run.shared(NumbaCache)
        run.shared(LogResumer)


def _incidents_at(run: Run, iteration: int) -> str:
    """Read from the file, which alone has both this launch's incidents and the earlier ones."""
    incidents = ledger.read(run.work_dir) if run.find(Recoverer) else []
    return ', '.join(sorted({
        f'{each.kind} {each.samples}' if each.kind == 'sample' else each.kind for each in incidents
        if each.in_force and each.covers(iteration) and each.kind != 'metric'}))


def _names(forget: Any) -> tuple[str, ...]:
    given = [forget] if isinstance(forget, str) else forget or ()
    if isinstance(given, (list, tuple, set)) and all(isinstance(each, str) for each in given):
        names = [name.strip() for each in given for name in each.split(',') if name.strip()]
        if all(name.count('.') < 2 and name.partition('.')[0].isidentifier() for name in names):
            return tuple(names)
    raise ValueError(f'forget={forget!r} is not a list of classes or of their attributes; try '
                     "['GridMask.l'] or ['GridMask']")
