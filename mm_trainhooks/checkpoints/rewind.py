"""What going back asks of checkpoints: which ones are outdated, and which must be kept."""
from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Sequence, Tuple, TypeVar

Span = Tuple[int, int]  # the first and the last iteration, counted from 1
T = TypeVar('T')


@dataclass
class Rewind:
    """Left as it is, it changes nothing."""

    passed_over: list[Span] = field(default_factory=list)  # iterations that must not be trained
    reach: int = 0  # how many iterations the run may want to go back
    restored: list[Span] = field(default_factory=list)  # once passed over, and to be trained now

    def outdates(self, iteration: int, passed_over: Sequence[Span]) -> bool:
        """Whether a file at `iteration`, whose run left out `passed_over`, is off its course."""
        def first_trained(number: int) -> int:
            for first, last in sorted(passed_over):
                if first <= number <= last:
                    number = last + 1
            return number

        if any(span[0] <= iteration and tuple(span) in self.restored for span in passed_over):
            return True
        return any(first_trained(first) <= min(last, iteration) for first, last in self.passed_over)

    def anchors(self, files: Iterable[tuple[int, T]], now: int) -> list[T]:
        """Of files with their iterations: one from beyond `reach`, and those that will follow it.

        That makes three at most, however often the run saves.
        """
        kept: list[tuple[int, T]] = []
        for iteration, file in sorted(files, key=lambda each: each[0]) if self.reach else ():
            if iteration <= now - self.reach:
                kept = [(iteration, file)]
            elif not kept or iteration - kept[-1][0] >= self.reach / 2:
                kept.append((iteration, file))
        return [file for _, file in kept]
