"""A request is only recorded where it arises; it is acted on at a safe point."""
from __future__ import annotations

import enum
from typing import Callable


class Request(enum.IntEnum):
    """Each is one bit of the word that ranks agree on."""

    CANCEL = 1  # end training properly
    INTERRUPT = 2  # suspend for Ctrl-C
    PAUSE = 4  # suspend, and stay stopped
    PREEMPT = 8  # suspend, and ask the cluster to run the job again
    SAVE = 16
    VALIDATING = 32  # this rank has validation batches left
    PROFILE = 64


SUSPENSIONS = (Request.INTERRUPT, Request.PAUSE, Request.PREEMPT)  # the first that applies wins
SUSPEND = sum(SUSPENSIONS)


class Requests:
    """Safe in a signal handler and in any thread: it takes no lock."""

    def __init__(self) -> None:
        self._reasons: dict[Request, str] = {}
        self._unsent: list[Request] = []
        self.on_add: Callable[[Request], None] = lambda request: None

    def add(self, request: Request, reason: str = '') -> None:
        self._reasons.setdefault(request, reason)
        self._unsent.append(request)
        self.on_add(request)

    def take(self) -> int:
        """The bits of all that came since the last call."""
        bits = 0
        while self._unsent:
            bits |= self._unsent.pop()
        return bits

    def reason(self, request: Request) -> str | None:
        return self._reasons.get(request)
