"""One start of the command, followed until the last of its processes has ended."""
from __future__ import annotations

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from ..base.process import STOP_SIGNALS, Process
from ..stopping import control, slurm, status
from ..stopping.requests import Request
from . import processes
from .channel import EXPORTED, Note, Order
from .notice import Notice
from .startup_watch import StartupWatch

_TICK_SECONDS = 0.25
# After the trainers, for torchrun, srun or `tee` to end by themselves.
WIND_DOWN_SECONDS = 5
# After one rank's failure, for the others to notice. torchrun allows them 30 s.
STRAGGLER_SECONDS = 60
_LEFTOVER_SECONDS = 10
_SI_KERNEL = 0x80


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the restarts
        print(f'mm-trainhooks run: {message}', file=sys.stderr, flush=True)


def status_of(note: Note) -> dict[str, Any]:
    """Empty, unless the launch of this note has written it."""
    fields = status.read(Path(note.work_dir))
    if fields.get('launch_id', note.earlier_launch) == note.earlier_launch:
        return {}
    if fields.get('state') == 'running':
        fields.update(status.first_failure(Path(note.work_dir), fields['launch_id']))
    return fields


class Signals:
    """Blocked and waited for, which also tells whether the terminal sent them."""

    def __init__(self) -> None:
        self._numbers = {*STOP_SIGNALS, signal.SIGCHLD}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            self._numbers.remove(signal.SIGHUP)
        self.first: int | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        try:
            yield
        finally:
            self.drain()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def drain(self) -> None:
        while signal.sigpending() & self._numbers:
            self.wait(0)

    def wait(self, seconds: float) -> tuple[int, bool] | None:
        """A request to stop, and whether our whole process group got it."""
        info = signal.sigtimedwait(self._numbers, seconds)
        if info is None or info.si_signo == signal.SIGCHLD:
            return None
        number = info.si_signo
        self.first = self.first or number
        return number, number == signal.SIGINT and info.si_code == _SI_KERNEL


class Attempt:
    def __init__(self, order: Order, signals: Signals, on_note: Callable[[Note], None],
                 hang_timeout: float | None, notice: Notice | None) -> None:
        self._order, self._signals, self._on_note = order, signals, on_note
        self._notice = notice
        self._strangers = processes.descendants()  # as after `exec > >(tee log)` in a script
        self._latest: dict[tuple[Process, float], Note] = {}
        self._failed_at: dict[Process, float] = {}
        self._wound_down_at: float | None = None
        self._wish_pending = False
        self.watch = StartupWatch(hang_timeout, self._strangers)
        self.code: int | None = None
        self.hang: str | None = None  # why the command was killed as it started
        self.wish: Request | None = None  # from a `stop` that found no job to ask

    @property
    def notes(self) -> list[Note]:
        return list(self._latest.values())

    def follow(self, words: Sequence[str], env: dict[str, str]) -> None:
        pid = processes.start(*slurm.exporting(EXPORTED, words, env))
        try:
            # Trainers may outlive their launcher: SIGUSR1 kills torchrun, and makes them save.
            while self.code is None or any(not note.closed and note.process.is_alive
                                           for note in self._latest.values()):
                request = self._signals.wait(_TICK_SECONDS)
                self.code = processes.reap().get(pid, self.code)
                self._read_notes()
                if request:
                    self._forward(*request)
                self._pass_on_wish()
                self._end_hung_start()
                self._wind_down()
                self._end_stragglers()
        finally:
            self._clear_leftovers()
        self._read_notes()

    def _read_notes(self) -> None:
        for note in self._order.take_notes():
            self._latest[note.process, note.began] = note
            self._on_note(note)
            if self._signals.first and note.start is not None and not note.closed:
                self._ask_to_stop([note], self._signals.first)  # it came too early for this one

    def _training(self) -> list[Note]:
        return [note for note in self._latest.values() if (
            note.process.is_alive if note.process.is_local else not note.closed)]

    def _forward(self, number: int, group_has_it: bool) -> None:
        """To the trainers alone, if there are any.

        A shell would die of it, srun would kill its tasks, and torchrun may allow only 30 s.
        """
        self._wound_down_at = None
        if not self._ask_to_stop(self._training(), number, group_has_it):
            self._send(processes.descendants(self._strangers), number, group_has_it)
            self._wound_down_at = float('inf')

    def _ask_to_stop(self, notes: list[Note], number: int, group_has_it: bool = False) -> bool:
        local = {note.process for note in notes if note.process.is_local}
        self._send(list(local), number, group_has_it)
        if local or not notes:
            return bool(local)  # the ranks agree, so one is enough
        fields = status_of(notes[-1])
        if fields.get('state') != 'running':
            return False
        try:
            control.send(Path(notes[-1].work_dir),
                         Request.INTERRUPT if number == signal.SIGINT else Request.PREEMPT,
                         fields['launch_id'])
        except OSError:
            return False
        return True

    @staticmethod
    def _send(targets: list[Process], number: int, group_has_it: bool) -> None:
        # A second Ctrl-C would abort the save.
        processes.send([process for process in targets
                        if not (group_has_it and process.shares_our_terminal_signals)], number)

    def _pass_on_wish(self) -> None:
        """A stop ends a command that is still starting. A cancel waits for the job to take it."""
        wish = self._notice and self._notice.take_request()
        if wish:
            self.wish, self._wish_pending = wish, True
        if not self.wish or not self._wish_pending:
            return
        for note in self._training():
            fields = status_of(note)
            if fields.get('state') == 'running':
                with contextlib.suppress(OSError):
                    control.send(Path(note.work_dir), self.wish, fields['launch_id'])
                    self._wish_pending = False
                return
        if self.wish is Request.PAUSE:
            self._wish_pending = False
            processes.send(processes.descendants(self._strangers), signal.SIGTERM)

    def _end_hung_start(self) -> None:
        self.hang = self.hang or self.watch.hang(self.notes)
        if self.hang:
            processes.send(processes.descendants(self._strangers), signal.SIGKILL)

    def _wind_down(self) -> None:
        """A script must not go on to its next lines as if training had finished."""
        if self._signals.first is None or self._training():
            return
        if self._wound_down_at is None:
            self._wound_down_at = time.monotonic() + WIND_DOWN_SECONDS
        elif time.monotonic() >= self._wound_down_at:
            self._wound_down_at = float('inf')
            processes.send(processes.descendants(self._strangers), self._signals.first)

    def _end_stragglers(self) -> None:
        """Not every launcher ends the other ranks, and a rank that raised may hang as it exits."""
        notes, now = [note for note in self.notes if note.process.is_local], time.time()
        for note in notes:
            if note.error is None and (note.closed or note.process.is_alive):
                self._failed_at.pop(note.process, None)
                continue
            failed_at = self._failed_at.setdefault(note.process, now)
            stuck = [other.process for other in notes if now - failed_at > STRAGGLER_SECONDS
                     and other.work_dir == note.work_dir and other.began < failed_at
                     and other.process.is_alive]
            if stuck:
                say(f'rank {note.rank} failed {STRAGGLER_SECONDS} s ago, so the ranks that are '
                    'still there are killed.')
                processes.send(stuck, signal.SIGKILL)
                self._failed_at[note.process] = float('inf')

    def _clear_leftovers(self) -> None:
        for number, seconds in ((0, WIND_DOWN_SECONDS), (signal.SIGTERM, _LEFTOVER_SECONDS),
                                (signal.SIGKILL, _LEFTOVER_SECONDS)):
            deadline = time.monotonic() + seconds
            told: set[Process] = set()
            while time.monotonic() < deadline:
                left = set(processes.descendants(self._strangers))
                processes.reap()
                if not left:
                    return
                if number == signal.SIGTERM and not told:
                    say(f'ending {len(left)} process(es) that the command left behind.')
                processes.send(left - told, number)
                told |= left
                self._signals.wait(_TICK_SECONDS)
