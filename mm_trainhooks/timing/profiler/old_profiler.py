"""torch's autograd profiler, with as much of `torch.profiler.profile`'s interface as we use."""
from __future__ import annotations

from typing import Any

from torch import profiler

from .operators import STEP_LABEL


class OldProfiler:
    def __init__(self, cuda: bool, warmup: int) -> None:
        from torch.autograd import profiler_legacy

        self._profile: Any = profiler_legacy.profile(use_cuda=cuda, record_shapes=True,
                                                     profile_memory=True)
        self._warmup = warmup  # it needs none, so these steps just pass
        self._steps = 0
        self._label: Any = None

    def __enter__(self) -> None:
        if self._steps == self._warmup:
            self._profile.__enter__()
        if self._steps >= self._warmup:
            self._label = profiler.record_function(f'{STEP_LABEL}#{self._steps}').__enter__()

    def step(self) -> None:
        if self._label is not None:
            self._label.__exit__(None, None, None)
        self._steps += 1
        self.__enter__()

    def __exit__(self, *_: Any) -> None:
        if self._label is not None:
            self._label.__exit__(None, None, None)
            self._profile.__exit__(None, None, None)

    def events(self) -> Any:
        return self._profile.function_events

    def export_chrome_trace(self, path: str) -> None:
        self._profile.export_chrome_trace(path)
