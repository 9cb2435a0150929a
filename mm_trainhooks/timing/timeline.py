"""Phases as the GPU lives through them, from events that are read once they have passed."""
from __future__ import annotations

from collections import deque
from typing import Any, Iterator

import torch


class DeviceTimeline:
    """Nothing here waits for the device.

    A phase lasts from its event to the next on the training stream. So it is charged with the
    kernels that it queued, and with the time that the device stood idle during it; a wait on the
    host that queued work hides costs nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._spare: list[Any] = []
        self._marks: list[tuple[str, Any]] = []
        self._steps: deque[tuple[list[tuple[str, Any]], bool]] = deque()

    def mark(self, phase: str) -> None:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((phase, event))

    def end_step(self, keep: bool) -> None:
        self.mark('hooks')
        self._steps.append((self._marks, keep))
        self._marks = self._marks[-1:]  # the end of one step is the start of the next

    def finished_steps(self) -> Iterator[dict[str, float]]:
        while self._steps and self._steps[0][0][-1][1].query():
            marks, keep = self._steps.popleft()
            seconds: dict[str, float] = {}
            for (phase, start), (_, end) in zip(marks, marks[1:]):
                seconds[phase] = seconds.get(phase, 0.0) + start.elapsed_time(end) / 1e3
                self._spare.append(start)
            if keep:
                yield seconds
