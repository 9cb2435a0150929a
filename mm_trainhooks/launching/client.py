"""The part of `mm-trainhooks run` inside each training process."""
from __future__ import annotations

import logging
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from ..base.arguments import UsageError
from ..base.ranks import rank_and_size
from ..base.text import describe_error
from ..run import ResumeError, Suspended, UnsupportedError
from ..run.events import Listener, Step
from ..run.protocol import Run
from ..stopping import status
from .channel import Note, Order
from .processes import Process

_LOOK_SECONDS = 1


class LauncherClient(Listener):
    """Tells `run` where this process trains and how it ends, and stops if `run` is killed."""

    def introduce(self, order: Order, work_dir: Path, logger: logging.Logger) -> None:
        self._order, self._logger = order, logger
        self._note = Note(Process.current(), rank_and_size()[0], str(work_dir),
                          status.read(work_dir).get('launch_id'))
        self._next_look = 0.0 if order.launcher.is_local else float('inf')

    def tell(self, **news: Any) -> None:
        vars(self._note).update(news)
        try:
            self._order.send(self._note)
        except OSError as error:
            if not self._note.closed:
                self._logger.warning('mm-trainhooks run cannot be reached, so it may not start '
                                     f'this job again: {error}')

    def tell_of(self, error: BaseException) -> None:
        on_purpose = isinstance(error, SystemExit) and not error.code
        self.tell(error=describe_error(error)[:2000], error_time=time.time(),
                  refused=isinstance(error, (ResumeError, UnsupportedError, UsageError)),
                  exit_code=128 + signal.SIGINT if isinstance(error, KeyboardInterrupt)
                  else 0 if on_purpose else None)

    def tell_of_unseen(self, error: Exception) -> None:
        if self._note.error is None and not self._note.closed:
            self.tell_of(error)

    def on_setup(self, run: Run) -> None:
        if Path(self._note.work_dir) != run.work_dir.absolute():  # rank 0 was given another
            self._note.work_dir = str(run.work_dir.absolute())
            self._note.earlier_launch = status.read(run.work_dir).get('launch_id')
        self.tell(set_up=True)

    def on_ready(self, run: Run) -> None:
        self.tell(start=run.position.iter)

    def on_step_end(self, run: Run, step: Step) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            if not self._order.launcher.is_alive:
                self._next_look = float('inf')
                self._logger.warning('mm-trainhooks run is gone, so this job stops too.')
                shutil.rmtree(self._order.inbox, ignore_errors=True)
                os.kill(os.getpid(), signal.SIGTERM)

    def on_error(self, run: Run, error: BaseException) -> None:
        self.tell_of(error)

    def on_close(self, run: Run) -> None:
        leaving = sys.exc_info()[1]
        self.tell(closed=True, exit_code=leaving.code if isinstance(leaving, Suspended)
                  else self._note.exit_code)
