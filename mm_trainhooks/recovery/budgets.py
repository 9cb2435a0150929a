"""How much a run may recover from, and what it says when that is used up."""
from __future__ import annotations

from dataclasses import dataclass

from . import ledger
from .ledger import Incident

_SHOWN = 10
_LIKELY_CAUSES = {
    'sample': 'the dataset is broken or incomplete, or the pipeline does not fit it',
    'update': 'the learning rate is too high, or a loss is unstable for some inputs',
    'step': 'the batch is too large for the memory, or the model does not fit some of the data',
    'divergence': 'the learning rate is too high, the warm-up too short, gradients need clipping, '
                  'or the model or the data change at this point',
    'metric': "the metric's config or its annotations are wrong",
}


class RecoveryError(RuntimeError):
    """The run cannot get past this failure by itself, and is not to be started again as it is."""


def _identity(incident: Incident) -> object:
    """A sample that fails in every epoch, on one rank after another, counts once."""
    if incident.kind != 'sample':
        return id(incident)
    if incident.drawn:
        return repr(incident.files)
    # Many samples may share a file; but an index that is a dict may change with every draw.
    numbered = all(isinstance(index, (int, str)) for index in incident.samples)
    return repr(incident.samples if numbered else incident.files or incident.samples)


@dataclass(frozen=True)
class Budgets:
    max_samples: int
    max_steps: int
    max_rollbacks: int

    def admit(self, incidents: list[Incident], *new: Incident) -> str | None:
        """Add incidents of one kind. If they are too many, the message with which the run ends."""
        kind = new[0].kind
        name = {'sample': 'max_samples', 'divergence': 'max_rollbacks'}.get(kind, 'max_steps')
        before = set(map(_identity, ledger.in_force(incidents, kind)))
        spent = before | set(map(_identity, new))
        if spent == before or len(spent) <= getattr(self, name):
            incidents += new
            return None
        return stop(incidents, new[-1], f'{name}={getattr(self, name)} is used up',
                    f'To go on all the same, raise {name}')


def stop(incidents: list[Incident], last: Incident, why: str, way_on: str = '') -> str:
    """Record that the run ends at `last`, and say so."""
    last.action = ledger.STOPPED
    incidents[:] = [each for each in incidents
                    if (each.action, each.kind, each.iterations) != (
                        ledger.STOPPED, last.kind, last.iterations)] + [last]
    same = [each for each in incidents if each.kind == last.kind]
    cause = (f'{last.source} has a mistake' if last.kind == 'step' and last.source
             else _LIKELY_CAUSES[last.kind])
    return '\n  '.join([
        f'RecoveryHook gives up: {why}. Most likely {cause}. The incidents:',
        *[f'{len(same) - _SHOWN} earlier ones'] * (len(same) > _SHOWN), *map(str, same[-_SHOWN:]),
        f'Mend the cause, and run the same command. Entries in {ledger.NAME} stay in force, and '
        f'count against the budgets, until you remove them.{way_on and f" {way_on}."}'])
