"""Keeps `sanity.json` up to date, over all launches of a run."""
from __future__ import annotations

import json
from typing import Any, Collection

from ..base import files, side_files
from ..checkpoints.store import Owner
from ..run.protocol import Run
from . import findings
from .check import Messages


class Record:
    """Rank 0 keeps this. A finding stays until its check is sure that the mistake is gone."""

    def __init__(self, run: Run, checks: Collection[str]) -> None:
        self._run = run
        self._path = run.work_dir / findings.NAME
        self._told: set[tuple[str, str]] = set()  # in this launch
        self._written = ''
        owner = run.find(Owner)
        identity: Any = {'run': owner.run, 'line': owner.line.number} if owner else {}
        earlier = self._read() if run.resumed else {}
        if not findings.belongs_to(earlier, identity.get('run'), identity.get('line')):
            earlier = {}
        self.stored = {**earlier, 'format': findings.FORMAT, **identity, 'findings': [
            each for each in earlier.get('findings', ()) if each['check'] in checks]}

    def _read(self) -> dict[str, Any]:
        try:
            return side_files.read(self._path, findings.SHAPE, findings.FORMAT) or {}
        except side_files.DamagedFileError as error:
            side_files.set_aside(error, 'The findings of earlier launches are lost.',
                                 self._run.warn)
        except (side_files.NewerFormatError, OSError) as error:
            self._run.warn(f'The findings of earlier launches cannot be read: {error}.')
        return {}

    def update(self, check: str, found: Messages, is_sure: bool) -> list[str]:
        """Returns the messages whose subjects are new in this launch."""
        entries = {(each['check'], each['subject']): each for each in self.stored['findings']
                   if each['check'] != check or each['subject'] in found or not is_sure}
        for subject, message in found.items():
            entries.setdefault((check, subject), {
                'check': check, 'subject': subject, 'iteration': self._run.position.iter,
            })['message'] = message
        self.stored['findings'] = list(entries.values())
        new = [subject for subject in found if (check, subject) not in self._told]
        self._told.update((check, subject) for subject in new)
        return [found[subject] for subject in new]

    def save(self) -> None:
        text = json.dumps(self.stored, indent=2) + '\n'
        try:
            if text != self._written:
                files.write_text(self._path, text)
                self._written = text
        except OSError as error:
            self._run.warn_once(findings.NAME, f'{self._path} cannot be written ({error}), so the '
                                               'findings are only in the log.')
