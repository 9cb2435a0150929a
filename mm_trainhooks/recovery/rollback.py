"""Chooses the iterations to pass over when a run goes back."""
from __future__ import annotations

from ..checkpoints.catalog import Catalog
from ..resume.settings import Settings
from ..run.protocol import Run
from . import ledger
from .budgets import Budgets, stop
from .ledger import Incident
from .loss_watch import LOOKBACK, MEMORY

_HALF_WIDTH = 20  # of the first window, in updates; in a short run, a hundredth of it
_WIDENING = 3


def _half_width(run: Run, stride: int, attempt: int) -> int:
    """`stride` is the number of iterations in an update."""
    return min(_HALF_WIDTH * stride, max(run.max_iters // 100, 4 * stride)) * _WIDENING ** attempt


def reach(run: Run, budgets: Budgets, stride: int) -> int:
    """How many iterations before the present one a window can begin."""
    if not budgets.max_rollbacks:
        return 0
    return min(LOOKBACK * stride + _half_width(run, stride, min(budgets.max_rollbacks, 10) - 1),
               run.max_iters)


def plan(run: Run, budgets: Budgets, incidents: list[Incident], onset: int, failed: int,
         stride: int, error: str) -> str | None:
    """Add the rollback for trouble from `onset` to `failed`, or say why the run ends instead."""
    earlier = [each for each in ledger.in_force(incidents, 'divergence')
               if each.first - MEMORY * stride <= onset <= each.last + MEMORY * stride]
    width = _half_width(run, stride, len(earlier))
    first = min([onset - width, *(each.first for each in earlier)])
    last = max([failed + width, *(each.last for each in earlier)])
    settings = run.shared(Settings)
    catalog = Catalog({settings.folder: ()}, settings.rewind)
    line = catalog.current_line()
    oldest = min((entry.iter for entry in catalog.along(line) if entry.ours), default=onset)
    incident = Incident('divergence', [(min(max(first, oldest + 1), onset),
                                        min(last, run.max_iters))], error=error)
    if oldest >= onset and budgets.max_rollbacks:
        return stop(incidents, incident, 'there is no checkpoint from before the trouble began',
                    f'The run was told to start from {line.start_path}; name a file from before '
                    f'iteration {onset} instead' if line.start_path else '')
    if earlier and last >= run.max_iters:
        return stop(incidents, incident, 'a wider window would leave nothing more to train')
    message = budgets.admit(incidents, incident)
    for each in ledger.in_force(incidents, 'update', 'step', 'metric') if not message else ():
        # These befell weights that are now given up.
        if each.is_failure and incident.first <= each.first <= run.position.iter + 1:
            each.action = ledger.UNDONE
    return message
