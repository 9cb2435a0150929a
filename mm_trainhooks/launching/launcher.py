"""Starts a command, and decides each time it ends whether to start it again."""
from __future__ import annotations

import errno
import signal
from pathlib import Path
from typing import NamedTuple, Sequence

from ..base.arguments import UsageError
from ..stopping.clusters import RequeueError
from ..stopping.slurm import Slurm
from . import channel, on_exit, processes, startup_watch
from .attempt import Attempt, Signals, say
from .channel import Order
from .notice import Notice
from .outcome import SUSPENDED, Outcome
from .processes import Process
from .work_dirs import WorkDirs

_MOST_IDLE_LAUNCHES = 3
_REQUEUED = '; the job is requeued'
_NO_RUNNER = (
    'no runner took the hooks, so nothing was saved for a resume. Either the command ended before '
    "it trained with MMEngine's or MMCV's runner, or its Python was out of reach: a script must "
    'add to PYTHONPATH and not replace it, Python must run without -I, -E and -S, and other nodes '
    'and containers must see this folder and this package under the same paths.')


def _one_line(text: str) -> str:
    """People and scripts look for the cause in the last line of the output."""
    return ' '.join(text.split())


class Ending(NamedTuple):
    code: int
    state: str  # as in `status.json`
    reason: str


def _announce(code: int, state: str, message: str) -> Ending:
    say(message)
    return Ending(code, state, message)


class Progress:
    """Counts the launches in a row that got no further."""

    def __init__(self) -> None:
        self.idle = 0
        self.most_idle = _MOST_IDLE_LAUNCHES
        self._starts: set[int] = set()
        self._promised = False
        self._incidents: set[str] = set()

    def add(self, outcome: Outcome) -> None:
        asked = outcome.status.get('most_idle_launches')  # RecoveryHook needs more, to be sure
        self.most_idle = asked if type(asked) is int else self.most_idle
        if outcome.start is not None and outcome.start not in self._starts:
            self._starts.add(outcome.start)
            self.idle, self._promised = 0, False
        incident = str(outcome.status.get('incident') or '')
        # The same incident again means that its record was lost, and the budgets with it.
        if incident and incident not in self._incidents:
            self._incidents.add(incident)
            self.idle, self._promised, self._starts = 0, False, set()  # a rollback goes back
        elif outcome.saved and not self._promised:
            # Taken on trust once: a script may wipe its work dir, and would loop for ever.
            self.idle, self._promised = 0, True
        else:
            self.idle += 1


class Launcher:
    def __init__(self, words: Sequence[str], hooks: str, work_dir: Path | None = None,
                 exit_command: str | None = None) -> None:
        self._words, self._hooks, self._exit_command = words, hooks, exit_command
        self._work_dir = str(work_dir or '')  # once a runner has told its own, that one
        self._signals = Signals()
        self._progress = Progress()
        self._work_dirs = WorkDirs(words, work_dir)
        self._notice = Notice(work_dir) if work_dir else None
        self._hang_timeout = startup_watch.timeout_in(hooks)
        self._resumes: bool | None = None  # unknown until a runner has taken the hooks

    def run(self) -> int:
        processes.adopt_orphans()
        with self._signals.held():
            try:
                ending = self._launch_until_done()
            except Exception as error:
                self._run_exit_command('failed', str(error))
                raise
            self._run_exit_command(ending.state, ending.reason)
        return ending.code

    def _launch_until_done(self) -> Ending:
        state, reason = None, ''
        try:
            with channel.inbox() as inbox:
                order = Order(self._hooks, inbox, Process.current())
                env, ending = order.environment(), None
                while ending is None:
                    outcome = self._launch(order, env)
                    ending = self._conclude(outcome)
            if outcome.wish or self._signals.first:
                state, reason = 'suspended', 'it was stopped before training began'
            elif ending.code:
                state, reason = 'failed', outcome.cause
            return ending
        finally:
            if self._notice:
                self._notice.close(state, reason)

    def _run_exit_command(self, state: str, reason: str) -> None:
        if self._exit_command:
            self._signals.drain()  # a Ctrl-C that stopped the job is not meant for this command
            on_exit.run(self._exit_command, state, reason, self._work_dir, self._signals)

    def _launch(self, order: Order, env: dict[str, str]) -> Outcome:
        if self._notice:
            self._notice.launch_begins()
        self._work_dirs.launch_begins(order.inbox)
        attempt = Attempt(order, self._signals, self._work_dirs.check, self._hang_timeout,
                          self._notice)
        try:
            attempt.follow(self._words, env)
        except OSError as error:
            if error.filename != self._words[0]:
                raise
            advice = '. Put `bash` or `python` before it' * (error.errno == errno.ENOEXEC)
            raise UsageError(
                f'{self._words[0]} could not be started: {error.strerror}{advice}') from None
        self._signals.drain()
        self._work_dirs.check_checkpoint(resumed=any(note.start for note in attempt.notes))
        self._hang_timeout = attempt.watch.timeout
        outcome = Outcome(attempt, order.take_crashes())
        if outcome.notes:
            self._resumes, self._work_dir = outcome.notes[0].resumes, outcome.notes[0].work_dir
            if outcome.is_clean or outcome.was_dropped:
                self._work_dirs.forget()
            elif self._resumes:
                self._work_dirs.left_unfinished(outcome.notes[0].work_dir)
        return outcome

    def _conclude(self, outcome: Outcome) -> Ending | None:
        """Returns None to start the command again."""
        stop = self._signals.first or outcome.stop_signal
        cause, given = _one_line(outcome.cause), outcome.status.get('reason') or ''
        if outcome.wish and outcome.state is None:
            return _announce(SUSPENDED, 'suspended',
                             'stopped by `mm-trainhooks stop` before training began.')
        if self._resumes is None and not outcome.hang:
            if stop:
                return Ending(outcome.code and 128 + stop, 'suspended',
                              f'stopped by {signal.Signals(stop).name} before training began')
            if not outcome.code:
                return _announce(0, 'finished', _NO_RUNNER)
            return _announce(
                outcome.code, 'failed',
                'the command failed before it had a runner to train, so it is not started again. '
                f'The cause: {cause}' if outcome.crashes else f'{cause}, and {_NO_RUNNER}')
        if outcome.refusal:
            return _announce(2, 'failed',
                             f'not starting the command again: {_one_line(outcome.refusal)}')
        if outcome.is_suspended:
            requeued = outcome.status.get('wants_requeue') and self._requeue()
            return Ending(0 if requeued else outcome.exit_code, 'suspended',
                          given + _REQUEUED * bool(requeued or outcome.status.get('requeued')))
        killed_after_the_end = outcome.state == 'finished' and outcome.code == 128 + signal.SIGKILL
        if outcome.is_clean and (stop or not killed_after_the_end):
            if outcome.code and not stop:
                return _announce(outcome.code, 'failed', f'training is {outcome.state or "over"}, '
                                 f'but the command exited with {outcome.code}.')
            return Ending(outcome.code, outcome.state or 'finished', given)
        if outcome.was_dropped and not stop:
            return _announce(0, 'failed', 'the command ended with 0, and left the run in '
                             f'{outcome.notes[0].work_dir} unfinished. The cause: {cause}')
        self._progress.add(outcome)
        obstacle = self._obstacle(outcome)
        if stop:
            ending = _announce(128 + stop, 'suspended', f'stopped by {signal.Signals(stop).name} '
                                                        'while no checkpoint could be saved.')
            # The job would have asked for this itself, had it been training.
            if stop != signal.SIGINT and not obstacle and self._requeue():
                return ending._replace(code=0, reason=ending.reason.rstrip('.') + _REQUEUED)
            return ending
        if obstacle:
            return _announce(outcome.exit_code or 1, 'failed',
                             f'giving up, because {obstacle}. The cause: {cause}')
        say(f'starting the command again. The cause: {cause}')
        return None

    def _obstacle(self, outcome: Outcome) -> str | None:
        if outcome.status.get('relaunch') is False:
            return 'the job asked not to be started again'
        if outcome.status.get('asked_to_stop') or outcome.wish:
            return 'the job had been asked to stop'
        if outcome.status.get('requeued'):
            return 'the job is requeued'
        if self._resumes is False:
            return 'without AutoResumeHook the job would start over'
        if self._work_dirs.obstacle:
            return self._work_dirs.obstacle
        if self._progress.idle >= self._progress.most_idle:
            return f'{self._progress.idle} launches in a row got no further'
        return None

    @staticmethod
    def _requeue() -> bool:
        """Requeues from the host, for a job that could not do it itself."""
        slurm = Slurm.detect()
        if slurm is None:
            return False
        try:
            slurm.requeue(None)
        except RequeueError as error:
            say(f'{slurm.name} is not requeued: {error}.')
            return False
        say(f'{slurm.name} is requeued.')
        return True
