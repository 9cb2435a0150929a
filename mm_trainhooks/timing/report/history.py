"""What the timing files say about a run."""
from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any, Dict

from ...base.side_files import DamagedFileError
from .. import phases, records, stragglers
from ..parts import Row
from ..wait_table import Waits

Launch = Dict[str, Any]


def step_means(launch: Launch) -> dict[str, float]:
    return {phase: launch['phases'][phase] / launch['steps']
            for phase in phases.STEP if phase in launch['phases']}


class History:
    """With `since_request`, steps count only from the last `mm-trainhooks profile WORK_DIR`."""

    def __init__(self, work_dir: Path, since_request: bool = False) -> None:
        def counted(launch: Launch) -> Launch:
            recent = launch.get('since_request', {})
            return {**launch, **recent} if since_request and recent.get('steps') else launch

        self.since_request = since_request
        self.left_out: list[str] = []  # why, for each file that cannot be used
        record = self._read(records.rank_path(work_dir, 0))
        self.name = work_dir.resolve().name
        self.launches: list[Launch] = record.get('launches', [])
        self.points = record.get('points', [])
        profile = self._read(records.profile_path(work_dir))
        # A work dir may have been used for another run before.
        current = self.launches and profile.get('written', 0) >= self.launches[0]['started']
        self.profile = profile if (current or not self.launches) and 'operators' in profile else {}
        # The verdict is on the last launch, since the config may have been fixed meanwhile.
        self.launch = counted(next((each for each in reversed(self.launches) if each['steps']), {}))
        outdated = self.profile and self.profile['written'] < self.launch.get('started', 0)
        self.profile_note = ', in an earlier launch' if outdated else ''
        self.ranks: dict[int, Launch] = {0: self.launch} if self.launch else {}
        for rank in records.ranks(work_dir):
            if not 0 < rank < self.launch.get('world_size', 1):
                continue
            for launch in self._read(records.rank_path(work_dir, rank)).get('launches', []):
                if launch['id'] == self.launch['id'] and launch['steps']:
                    self.ranks[rank] = counted(launch)
        self.rank_means = stragglers.without_waits_for_rank_0(
            {rank: step_means(launch) for rank, launch in self.ranks.items()})
        self.means = {
            phase: sum(each.get(phase, 0) for each in self.rank_means.values()) / len(self.ranks)
            for phase in phases.STEP if any(phase in each for each in self.rank_means.values())}
        self.step_seconds = sum(self.means.values())

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            return records.read(path)
        except DamagedFileError as error:
            self.left_out.append(str(error))
        except OSError as error:
            self.left_out.append(f'{path} cannot be read: {error.strerror}')
        return {}

    @property
    def samples_per_second(self) -> float:
        return (self.launch['samples'] / self.launch['steps'] * self.launch['world_size']
                / self.step_seconds)

    @property
    def peak_memory(self) -> int:
        return max(launch['peak_memory'] for launch in self.ranks.values())

    @property
    def transforms(self) -> list[tuple[str, float]]:
        return sorted(self.profile.get('transforms', {}).items(), key=lambda item: -item[1])

    @property
    def operators(self) -> list[tuple[str, float]]:
        return [(each['name'], each['seconds']) for each in self.profile.get('operators', ())]

    @property
    def parts(self) -> list[Row]:
        return self.profile.get('parts', [])

    @property
    def waits(self) -> Waits:
        """Empty unless some line waits."""
        waits = self.profile.get('waits', {})
        return waits if waits.get('lines') else {}

    @property
    def memory_growth(self) -> list[dict[str, Any]]:
        """For each kind of memory, the warning of the rank that has the least time left."""
        warnings = [each for launch in self.ranks.values()
                    for each in launch.get('memory_growth', {}).items()]
        return list(dict(sorted(warnings, key=lambda each: -each[1]['seconds_left'])).values())

    @property
    def wall(self) -> dict[str, float]:
        """Returns the wall time of rank 0, over all launches and the gaps between them."""
        wall: dict[str, float] = defaultdict(float)
        kept = float('inf')  # no iteration after this one outlived the later launches
        for launch, later in reversed(list(zip(self.launches, [*self.launches[1:], None]))):
            for kind, seconds in launch['wall'].items():
                wall[kind] += seconds
            for kind in phases.STARTUP:
                seconds = launch.get('startup', {}).get(kind, 0)
                wall[kind] += seconds
                wall['starting'] -= seconds
            if later is None:
                continue
            if launch['whole'] and later['whole']:
                wall['stopped'] += max(later['started'] - launch['updated'], 0)
            kept = min(kept, later['first_iter'])
            first, last = launch['first_iter'], launch['last_iter']
            if last > max(kept, first):
                lost = launch['wall'].get('training', 0) * min((last - kept) / (last - first), 1)
                wall['training'] -= lost
                wall['repeated'] += lost
        return {kind: wall[kind] for kind in phases.WALL if wall[kind] > 0}
