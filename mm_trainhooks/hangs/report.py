"""The report on a hang. Ranks meet in a folder, since their process group may be what is stuck."""
from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from typing import Any, Callable

from ..base import files
from .watchdog import Dump, Progress

_MOST_WORKERS = 4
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

    def _answers(self) -> dict[int, dict[str, Any]]:
        return {int(path.stem[len('rank_'):]): files.read_json(path)
                for path in self.folder.glob('rank_*.json')}

    def leave_early(self, progress: Progress, dump: Dump) -> Path:
        """This rank's stacks alone, for a standstill that may yet end. Returns their folder."""
        folder = self.folder.with_name(f'{self.folder.name}_early')
        folder.mkdir(exist_ok=True)
        files.write_text(folder / f'rank_{self._rank}.txt',
                         f"In phase '{progress.phase}' after iteration {progress.iteration}:\n"
                         f'{dump.stacks}', durable=True)
        return folder

    def contribute(self, progress: Progress, dump: Dump, conclude: Callable[[str], None]) -> None:
        """The lowest rank that answers calls `conclude(verdict)`; the others wait for it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        files.write_text(self.folder / f'rank_{self._rank}.txt', dump.stacks, durable=True)
        files.write_json(self.folder / f'rank_{self._rank}.json',
                         {**progress._asdict(), 'stuck_workers': dump.stuck_workers}, durable=True)
        _wait_for(lambda: len(list(self.folder.glob('rank_*.json'))) == self._world_size,
                  _WAIT_FOR_RANKS_SECONDS)
        answers, summary = self._answers(), self.folder / 'summary.txt'
        if self._rank != min(answers):
            _wait_for(summary.exists, _WAIT_FOR_VERDICT_SECONDS)
            return
        stuck = [f"rank {rank}'s {worker}" for rank in sorted(answers)
                 for worker in answers[rank].pop('stuck_workers')]
        states = {rank: Progress(**answer) for rank, answer in answers.items()}
        text = '; '.join([verdict(states, self._world_size), *stuck[:_MOST_WORKERS]])
        try:
            conclude(text)
        finally:
            files.write_text(summary, f'{text}\n', durable=True)
