"""Keeps `validations.json` up to date. Only rank 0 writes."""
from __future__ import annotations

import functools
import hashlib
import numbers
from typing import Any

from ..checkpoints import config_diff
from ..checkpoints.store import Owner
from ..run.metrics import Scores
from ..run.protocol import Run
from . import records
from .records import MISSING, PENDING, SCORED, Records, Validation

_OF_THE_LAUNCH = ('resume', 'resume_from', 'auto_resume', 'launcher', 'work_dir', 'seed', 'gpu_ids')


def numbers_in(scores: Scores) -> dict[str, Any]:
    return {str(name): value if type(value) is int else float(value)
            for name, value in scores.items() if isinstance(value, numbers.Real) or (
                getattr(value, 'ndim', None) == 0 and isinstance(value.item(), numbers.Real))}


class Logbook:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.records = Records()
        self._predicted: dict[str, Validation] = {}

    @functools.cached_property
    def config_digest(self) -> str:
        settings = sorted(item for item in config_diff.flatten(self._run.config_text).items()
                          if item[0] not in _OF_THE_LAUNCH)
        return hashlib.blake2b(ascii(settings).encode(), digest_size=8).hexdigest()

    def note_predicted(self, validation: Validation) -> None:
        validation.context['config'] = self.config_digest
        self.note(validation)

    def predicted(self, validation_id: str) -> Validation | None:
        """Returns it if an earlier launch with this config stopped while it waited for it."""
        return self._predicted.get(validation_id)

    def open(self, pending_id: str | None) -> Validation | None:
        """Forgets what the launch will do again. Returns the validation whose scores it lacks."""
        run, owner = self._run, self._run.find(Owner)
        stored, iteration = Records.read(run.work_dir), run.position.iter
        self._predicted = {each.id: each for each in stored.validations if each.state == PENDING
                           and each.context.get('config') == self.config_digest}
        self.records = Records(owner.run if owner else None)
        if run.resumed and (None in (stored.run, self.records.run)
                            or stored.run == self.records.run):
            self.records.checked = stored.checked
            self.records.validations = [
                each for each in stored.validations if each.id == pending_id
                or each.iteration < iteration + (not run.validation_pending)]
        validations = self.records.validations
        # A checkpoint from before the validation cannot name it, if the stack itself resumes.
        if not run.resumes_itself and validations and validations[-1].state == PENDING:
            pending_id = validations[-1].id
        for each in validations:
            if each.state == PENDING and each.id != pending_id:
                each.state, each.reason = MISSING, 'the job ended before its metric did'
        if stored.validations:
            self.write()
        return next((each for each in validations if each.id == pending_id), None)

    def note(self, validation: Validation) -> None:
        self.records.validations = [
            *(each for each in self.records.validations if each.id != validation.id), validation]
        self.write()

    def note_outcome(self, validation: Validation, scores: Scores, reason: str | None) -> None:
        validation.scores, validation.reason = numbers_in(scores), reason
        validation.texts = {str(name): value for name, value in scores.items()
                            if isinstance(value, str)}
        validation.state = MISSING if reason and not scores else SCORED
        self.note(validation)

    def write(self) -> None:
        if self._run.ranks.is_main:
            try:
                self.records.write(self._run.work_dir)
            except OSError as error:
                self._run.warn_once(records.NAME, f'{records.NAME} could not be written: {error}')
