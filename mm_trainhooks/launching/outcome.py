"""What became of one start of the command. Its exit status alone does not tell.

torchrun exits with 1 after a suspension, and `python train.py | tee log` with 0 after a crash.
"""
from __future__ import annotations

import signal
from typing import Any

from ..base.process import STOP_SIGNALS
from ..base.text import name_some
from ..stopping.status import LOST_RANK, WHY_LOST
from .attempt import Attempt, status_of
from .channel import Crash, Note

_ENDED = ('finished', 'cancelled')
SUSPENDED = 75


class Outcome:
    def __init__(self, attempt: Attempt, crashes: list[Crash]) -> None:
        self.code, self.hang, self.wish = attempt.code or 0, attempt.hang, attempt.wish
        self.crashes = crashes
        self._runs = _runs(attempt.notes)
        unfinished = [run for run in self._runs
                      if run[0].resumes and status_of(run[0]).get('state') not in _ENDED]
        self.notes = (unfinished or self._runs or [[]])[-1]
        self.status: dict[str, Any] = status_of(self.notes[0]) if self.notes else {}
        self.state: str | None = self.status.get('state')
        self.start = next((note.start for note in self.notes if note.start is not None), None)
        self.saved = self.status.get('launches_without_progress') == 0
        self.refusal = next((note.error for note in self.notes if note.refused), None)
        self._own_code = next((note.exit_code for note in self.notes
                               if note.exit_code is not None), None)

    @property
    def is_clean(self) -> bool:
        """Training was not cut short, whatever the command did afterwards."""
        if self.state is not None:
            return self.state in _ENDED
        return bool(self.notes) and all(note.closed and not note.error for note in self.notes)

    @property
    def is_suspended(self) -> bool:
        """Also true if a hook has called `sys.exit(0)`, which is no crash either."""
        return (self.state == 'suspended' or self._own_code == 0) and (
            'relaunch' not in self.status)

    @property
    def was_dropped(self) -> bool:
        """Whether this is a failed trial of a sweep, which the script left behind on purpose."""
        if self.code or len(self._runs) < 2 or self.status.get('relaunch'):
            return False
        crashed = {crash.pid for crash in self.crashes}
        caught = all(note.error and note.process.pid not in crashed for note in self.notes)
        return caught or self.notes is not self._runs[-1]

    @property
    def stop_signal(self) -> int | None:
        """The signal of a stop that came when training could not act on it."""
        if self._own_code == 128 + signal.SIGINT:
            return signal.SIGINT
        # Once training runs, these are the marks of a launcher that cleared up after a crash.
        return self.code - 128 if self.start is None and self.code - 128 in STOP_SIGNALS else None

    @property
    def exit_code(self) -> int:
        if self._own_code is not None:
            return self._own_code
        if self.state == 'suspended':  # and killed on its way out
            return 0 if self.status.get('requeued') else SUSPENDED
        return self.code or int(not self.is_clean)

    @property
    def cause(self) -> str:
        if self.hang:
            return self.hang
        failed = sorted((note for note in self.notes if note.error),
                        key=lambda note: note.error_time)
        reason = self.status.get('reason') if self.state not in _ENDED else None
        reason = reason or next((note.error for note in failed), None)
        silent = [str(note.rank) for note in self.notes if not note.closed and not note.error]
        if silent and reason and reason.startswith(LOST_RANK):
            return f'rank {name_some(silent)} ended without a word: {WHY_LOST}'
        if failed and silent:
            return f'{reason}; rank {name_some(silent)} ended without a word, as after a kill'
        if reason:
            return reason
        when = ' before training began' * (self.start is None)
        if self.crashes and self.start is None:
            return f'{self.crashes[0].error} (before training began)'
        if 0 < self.code - 128 < 32:
            return f'the command died of {signal.Signals(self.code - 128).name}{when}'
        if silent and self.start is not None:
            return 'the trainer ended without a word, as after a kill'
        return f'the command exited with {self.code}{when}'


def _runs(notes: list[Note]) -> list[list[Note]]:
    """The ranks of each run, in order: a script may train several, or try one again."""
    runs: dict[str, dict[int, Note]] = {}
    firsts = [note for note in notes if note.rank == 0]
    for note in sorted(notes, key=lambda note: note.began):
        # Until its hooks are set up, a rank knows only the work dir that its script gave it.
        lead = note if note.set_up or not firsts else min(
            firsts, key=lambda first, note=note: abs(first.began - note.began))  # type: ignore[misc]
        runs.setdefault(lead.work_dir, {})[note.rank] = note
    return [[run[rank] for rank in sorted(run)] for run in runs.values()]
