"""How much a run may recover from, and what it says when that is used up."""
from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Callable

from . import ledger
from .ledger import Incident

# Unless max_samples is given: these shares of the dataset, within these bounds.
_SHARE_OF_FILES, _SHARE_OF_SAMPLES, _LEAST_SAMPLES, _MOST_SAMPLES = 0.05, 0.2, 5, 100
_SHOWN = 10
_LIKELY_CAUSES = {
    'sample': 'the dataset is broken or incomplete, or the pipeline has a bug',
    'update': 'the learning rate is too high, or a loss is unstable for some inputs',
    'step': 'the model does not fit some of the data',
    'divergence': 'the learning rate is too high, the warm-up too short, gradients need clipping, '
                  'or the model or the data change at this point',
    'metric': "the metric's config or its annotations are wrong",
}


class RecoveryError(RuntimeError):
    """The run cannot get past this failure by itself, and is not to be started again as it is."""


def identity(incident: Incident) -> object:
    """A sample that fails in every epoch, on one rank after another, counts once."""
    if incident.kind != 'sample':
        return id(incident)
    if incident.drawn:
        return repr(incident.files)
    # Many samples may share a file; but an index that is a dict may change with every draw.
    numbered = all(isinstance(index, (int, str)) for index in incident.samples)
    return repr(incident.samples if numbered else incident.files or incident.samples)


def _files_or_sample(incident: Incident) -> object:
    """A wrapper such as RepeatDataset gives one broken file many indices."""
    return repr(incident.files) if incident.files else identity(incident)


@dataclass(frozen=True)
class Budgets:
    max_samples: int | None
    max_steps: int
    max_rollbacks: int
    dataset_size: Callable[[], int] = lambda: 0  # noqa: E731
    # Given the earlier incidents and the last one, it returns sentences that fit them, if any.
    advise: Callable[[list[Incident], Incident], str] = lambda earlier, last: ''  # noqa: E731

    def _limits(self, new: Incident) -> list[tuple[str, int, Callable[[Incident], object]]]:
        """Returns each argument that limits `new`, its value, and what an entry counts as."""
        if new.kind != 'sample':
            name = 'max_rollbacks' if new.kind == 'divergence' else 'max_steps'
            return [(name, getattr(self, name), identity)]
        limits: list[tuple[str, int, Callable[[Incident], object]]]
        if self.max_samples is not None:
            limits = [('max_samples', self.max_samples, identity)]
        else:  # what a person has left out has no error, and is no sign of a bug
            files, samples = (
                min(max(int(self.dataset_size() * share), _LEAST_SAMPLES), _MOST_SAMPLES)
                for share in (_SHARE_OF_FILES, _SHARE_OF_SAMPLES))
            limits = [('max_samples', files, lambda each: each.error and _files_or_sample(each)),
                      ('max_samples', samples, lambda each: each.error and identity(each))]
        if new.fatal:  # such a sample costs launches, as a step does
            limits.append(('max_steps', self.max_steps, lambda each: each.fatal and identity(each)))
        return limits

    def used_up(self, incidents: list[Incident], *new: Incident) -> tuple[str, int] | None:
        """Returns the argument and its value, if incidents of one kind would be too many."""
        for name, most, counts_as in self._limits(new[0]):
            before = set(filter(None, map(counts_as, ledger.in_force(incidents, new[0].kind))))
            spent = before | {counts_as(each) or identity(each) for each in new}
            if spent != before and len(spent) > most:
                return name, most
        return None

    def admit(self, incidents: list[Incident], *new: Incident,
              forgiven: Callable[[Incident], bool] = lambda each: False) -> str | None:
        """Adds incidents of one kind. If they are too many, returns the run's last message."""
        used_up = self.used_up(incidents, *new) and self.used_up(
            [each for each in incidents if not forgiven(each)], *new)
        if not used_up:
            incidents += new
            return None
        name, most = used_up
        share = (f', which is the default for a dataset of {self.dataset_size()} samples'
                 if name == 'max_samples' and self.max_samples is None else '')
        return self.stop(incidents, new[-1], f'{name}={most} is used up{share}',
                         f'To go on all the same, raise {name}')

    def stop(self, incidents: list[Incident], last: Incident, why: str, way_on: str = '',
             cause: str = '') -> str:
        """Records that the run ends at `last`, and returns the message that says so."""
        advice = self.advise(incidents, last)
        last.action = ledger.STOPPED
        incidents[:] = [each for each in incidents
                        if (each.action, each.kind, each.iterations) != (
                            ledger.STOPPED, last.kind, last.iterations)] + [last]
        same = [each for each in incidents if each.kind == last.kind]
        cause = cause or (f'{last.source} has a mistake' if last.kind == 'step' and last.source
                          else _LIKELY_CAUSES[last.kind])
        return '\n  '.join([
            f'RecoveryHook gives up: {why}. {advice or f"Most likely {cause}."}'
            f'{_common_error(same)} The incidents:',
            *[f'{len(same) - _SHOWN} earlier ones'] * (len(same) > _SHOWN),
            *map(str, same[-_SHOWN:]),
            f'Fix the cause, and run the same command.{way_on and f" {way_on}."}'])


def _common_error(incidents: list[Incident]) -> str:
    (gist, count), = Counter(each.gist for each in incidents).most_common(1)
    if count < 2 or not gist or incidents[0].kind not in ('sample', 'step'):
        return ''
    example = next(each for each in incidents if each.gist == gist)
    where = f' in {example.source}' if example.source else ''
    return f' {count} of {len(incidents)} failed{where} with {example.first_line}.'
