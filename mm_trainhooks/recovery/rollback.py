"""Chooses the iterations to skip when a run goes back."""
from __future__ import annotations

from ..checkpoints.catalog import Catalog
from ..resume.settings import Settings
from ..run.protocol import Run
from . import ledger
from .budgets import Budgets
from .ledger import Incident
from .loss_watch import LONGEST_PROBATION, LOOKBACK, MEMORY, PATIENCE, ROSE, Rise

_HALF_WIDTH = 20  # of the first window, in updates; in a short run, a hundredth of it
_WIDENING = 3


def _half_width(run: Run, stride: int, attempt: int) -> int:
    """`stride` is the number of iterations in an update."""
    return min(_HALF_WIDTH * stride, max(run.max_iters // 100, 4 * stride)) * _WIDENING ** attempt


def probation(run: Run, stride: int) -> int:
    """Returns for how many more updates a rise may go on. A short run cannot wait long."""
    return min(LONGEST_PROBATION, max(run.max_iters // stride // 5 - PATIENCE, 0))


def reach(run: Run, budgets: Budgets, stride: int) -> int:
    """How many iterations before the present one a window can begin."""
    if not budgets.max_rollbacks:
        return 0
    return min((LOOKBACK + probation(run, stride)) * stride
               + _half_width(run, stride, min(budgets.max_rollbacks, 10) - 1), run.max_iters)


def met_again(incidents: list[Incident], rise: Rise, stride: int, action: str) -> list[Incident]:
    """Returns the rollbacks with this action that did nothing against `rise`.

    The first update after a window has the weights from before it. If its loss is already high,
    the cause lies in the data or the code.
    """
    return [each for each in incidents
            if (each.kind, each.action) == ('divergence', action)
            and (each.error or '').startswith(ROSE)
            and each.first - MEMORY * stride <= rise.established <= each.last + stride]


def _oldest_checkpoint(run: Run) -> tuple[int | None, str | None]:
    """Returns its iteration, and the file that the run was told to start from."""
    settings = run.shared(Settings)
    catalog = Catalog({settings.folder: ()}, settings.rewind)
    line = catalog.current_line()
    return (min((entry.iter for entry in catalog.along(line) if entry.ours), default=None),
            line.start_path)


def take_back(run: Run, incidents: list[Incident], rise: Rise, stride: int) -> bool:
    """Lifts the rollbacks that `rise` shows to be needless, if there is a way back before them."""
    needless = met_again(incidents, rise, stride, ledger.ACTIONS['divergence'])
    oldest = _oldest_checkpoint(run)[0]
    if not needless or oldest is None or any(each.first <= oldest for each in needless):
        return False
    for each in needless:
        each.action = ledger.ACCEPTED
    return True


def plan(run: Run, budgets: Budgets, incidents: list[Incident], onset: int, failed: int,
         stride: int, error: str) -> str | None:
    """Add the rollback for trouble from `onset` to `failed`, or say why the run ends instead."""
    earlier = [each for each in ledger.in_force(incidents, 'divergence')
               if each.first - MEMORY * stride <= onset <= each.last + MEMORY * stride]
    width = _half_width(run, stride, len(earlier))
    first = min([onset - width, *(each.first for each in earlier)])
    last = max([failed + width, *(each.last for each in earlier)])
    oldest, start_path = _oldest_checkpoint(run)
    oldest = onset if oldest is None else oldest
    incident = Incident('divergence', [(min(max(first, oldest + 1), onset),
                                        min(last, run.max_iters))], error=error)
    if oldest >= onset and budgets.max_rollbacks:
        return budgets.stop(
            incidents, incident, 'there is no checkpoint from before the trouble began',
            f'The run was told to start from {start_path}; name a file from before iteration '
            f'{onset} instead' if start_path else '')
    if earlier and last >= run.max_iters:
        return budgets.stop(incidents, incident, 'a wider window would leave nothing more to train')
    message = budgets.admit(incidents, incident)
    for each in ledger.in_force(incidents, 'update', 'step', 'metric') if not message else ():
        # These befell weights that are now given up.
        if each.is_failure and incident.first <= each.first <= run.position.iter + 1:
            each.action = ledger.UNDONE
    return message
