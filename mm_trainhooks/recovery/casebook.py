"""Weighs the evidence against a step or a sample, from one launch to the next.

A failure that comes twice at one place is that place's fault. Two things make a failure weaker
evidence: nobody saw it, so it may have been a kill from outside; or its launch had trained
nothing yet, so the machine may fail at any step.
"""
from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ..base import files, shapes, side_files
from .ledger import Incident, parse

NAME = '.mm_trainhooks.suspects'
# In a row, with no save. An error may take four to convict, and a kill may come between them.
MOST_IDLE_LAUNCHES = 6
_PROOF = 12
# Two errors or four kills. A relaunch begins with the validation, so it has trained nothing.
_PROOF_FOR_A_VALIDATION = 9
_FORMAT = 1
_SHAPE = {'format': range(_FORMAT, _FORMAT + 1), 'id': str, 'saved': bool,
          'suspects': [{'incident': dict, 'weight': shapes.COUNT, 'after_training': bool}],
          'on_trial': [(str, shapes.COUNT, bool)]}


@dataclass
class Failure:
    # The source of a failure among the hooks, when it is not known which one was running.
    SOME_HOOK: ClassVar[str] = '?'

    incident: Incident  # what would go into the ledger
    witnessed: bool  # an error, a crash or a hang, and not a silent end
    after_training: bool

    @property
    def weight(self) -> int:
        return _PROOF // (2 if self.witnessed else 3) // (1 if self.after_training else 2)


@dataclass
class Suspect:
    incident: Incident
    weight: int = 0
    after_training: bool = False  # any of its failures

    @property
    def is_guilty(self) -> bool:
        """The stack's own hooks log and save, and skipping a step would not stop them."""
        proof = _PROOF_FOR_A_VALIDATION if self.incident.kind == 'metric' else _PROOF
        return self.weight >= proof and self.incident.source != Failure.SOME_HOOK

    def is_at(self, incident: Incident) -> bool:
        own = self.incident
        return (own.kind, own.first) == (incident.kind, incident.first) and (
            own.kind != 'sample' or own.samples == incident.samples)


@dataclass
class Casebook:
    """Every rank has a copy, and rank 0 writes the file."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])  # of the work dir
    saved: bool = False  # the run has had a checkpoint
    suspects: list[Suspect] = field(default_factory=list)
    # Entries since which no step has been trained, so that the machine may yet be to blame. Each
    # has its kind, its first iteration, and whether it ever failed after training.
    on_trial: list[tuple[str, int, bool]] = field(default_factory=list)

    @classmethod
    def read(cls, work_dir: Path) -> Casebook:
        """A damaged file counts as empty, since failures that recur bring its content back."""
        stored = side_files.read_or_empty(work_dir / NAME, _SHAPE)
        with contextlib.suppress(KeyError, ValueError):
            return cls(stored['id'], stored['saved'],
                       [Suspect(parse(each['incident']), each['weight'], each['after_training'])
                        for each in stored['suspects']], list(map(tuple, stored['on_trial'])))
        return cls()

    def write(self, work_dir: Path) -> None:
        stored: dict[str, Any] = {**vars(self), 'format': _FORMAT, 'suspects': [
            {**vars(each), 'incident': each.incident.stored()} for each in self.suspects]}
        with contextlib.suppress(OSError):  # a full disk must not end training
            files.write_json(work_dir / NAME, stored, durable=True)

    def acquit_before(self, iteration: int) -> None:
        """A validation comes after the iteration whose number it has."""
        self.suspects = [each for each in self.suspects
                         if each.incident.first + (each.incident.kind == 'metric') >= iteration]

    def add(self, failure: Failure) -> Suspect:
        suspect = next((each for each in self.suspects if each.is_at(failure.incident)), None)
        if suspect is None:
            suspect = Suspect(failure.incident)
            self.suspects.append(suspect)
        if failure.witnessed or suspect.incident.source == Failure.SOME_HOOK:
            suspect.incident = failure.incident
        suspect.weight += failure.weight
        suspect.after_training |= failure.after_training
        return suspect
