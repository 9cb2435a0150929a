"""The report on a hang. Ranks meet in a folder, since their process group may be what is stuck."""
from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from typing import Callable

from ..base import files
from .watchdog import Progress

_WAIT_FOR_RANKS_SECONDS = 15
_WAIT_FOR_VERDICT_SECONDS = 90  # covers a slow requeue


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


def _ranks(numbers: list[int]) -> str:
    shown = ', '.join(map(str, numbers[:16])) + (', ...' if len(numbers) > 16 else '')
    return f'rank {shown} is' if len(numbers) == 1 else f'ranks {shown} are'


def verdict(states: dict[int, Progress], world_size: int) -> str:
    groups = defaultdict(list)
    for rank, state in sorted(states.items(), key=lambda item: (item[1][:2], item[0])):
        groups[state.iteration, state.moves, state.phase].append(rank)
    silent = [rank for rank in range(world_size) if rank not in states]
    parts = [f'{_ranks(silent)} not answering'] if silent else []
    for (iteration, _, phase), ranks in groups.items():
        behind = 'behind, ' if len(groups) > 1 and not parts else ''
        parts.append(f"{_ranks(ranks)} {behind}in phase '{phase}' after iteration {iteration}")
    return '; '.join(parts)


class HangReport:
    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.folder = folder
        self._rank = rank
        self._world_size = world_size

    def begun(self) -> bool:
        return self.folder.exists()

    def _states(self) -> dict[int, Progress]:
        return {int(path.stem[len('rank_'):]): Progress(**files.read_json(path))
                for path in self.folder.glob('rank_*.json')}

    def contribute(self, progress: Progress, stacks: str, conclude: Callable[[str], None]) -> None:
        """The lowest rank that answers calls `conclude(verdict)`; the others wait for it."""
        self.folder.mkdir(exist_ok=True)
        files.write_text(self.folder / f'rank_{self._rank}.txt', stacks, durable=True)
        files.write_json(self.folder / f'rank_{self._rank}.json', progress._asdict(), durable=True)
        _wait_for(lambda: len(list(self.folder.glob('rank_*.json'))) == self._world_size,
                  _WAIT_FOR_RANKS_SECONDS)
        states, summary = self._states(), self.folder / 'summary.txt'
        if self._rank != min(states):
            _wait_for(summary.exists, _WAIT_FOR_VERDICT_SECONDS)
            return
        text = verdict(states, self._world_size)
        try:
            conclude(text)
        finally:
            files.write_text(summary, f'{text}\n', durable=True)
