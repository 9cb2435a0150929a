"""A launch that a command starts in a scratch folder, and that must stay inside it."""
from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from ..base import files
from ..resume.settings import Settings
from ..run import Suspended, UnsupportedError
from ..run.events import Listener
from ..run.protocol import Run
from ..stopping import clusters


@dataclass
class Plan:
    """What the command tells its launch. Both have one version, so it needs no format number."""

    folder: str
    task: str  # 'verify', 'replay' or 'profile'
    config: str
    cfg_options: list[str]
    real_work_dirs: list[str]  # those known from outside the config
    details: dict[str, Any]

    def write(self) -> None:
        files.write_json(Path(self.folder, 'plan.json'), asdict(self))

    @classmethod
    def read(cls, folder: str) -> Plan:
        return cls(**files.read_json(Path(folder, 'plan.json')))

    @property
    def work_dir(self) -> Path:
        return Path(self.details.get('work_dir') or Path(self.folder, 'work'))

    @property
    def outcome_path(self) -> Path:
        return Path(self.folder, 'outcome.json')

    def holds(self, path: str | Path) -> bool:
        return files.is_inside(path, self.folder) or files.is_inside(path, self.work_dir)

    def refuse(self, reason: str) -> NoReturn:
        files.write_json(self.outcome_path, {'refused': reason})
        raise UnsupportedError(reason)


class _NoCluster(clusters.Cluster):
    """Found before any real one: the job around a trial is not the trial's to requeue."""

    name = 'no cluster'

    @classmethod
    def detect(cls) -> _NoCluster:
        return cls()

    def requeue(self, checkpoint: str | None) -> None:
        raise clusters.RequeueError('this is a trial run')


class Trial(Listener):
    def __init__(self, folder: str, **facts: bool) -> None:
        """`facts` are of the user's config, such as `probed`: it turns on users' hook points."""
        self.plan, self.facts = Plan.read(folder), facts

    def on_setup(self, run: Run) -> None:
        clusters.register(_NoCluster)
        self._keep_inside(run.work_dir, *run.state.stock_folders)
        path = run.state.requested[1]
        if run.position.iter or (path is not None and not self.plan.holds(path)):
            self.plan.refuse('the training command resumes from a checkpoint; give one that '
                             'starts afresh')

    def on_prepare(self, run: Run) -> None:
        # Hooks get this event before the shared machinery, which then locks the folder.
        self._keep_inside(run.shared(Settings).folder)

    def _keep_inside(self, *folders: Path) -> None:
        for folder in folders:
            if not self.plan.holds(folder):
                self.plan.refuse(f'the training command would save to {folder}, outside the '
                                 'scratch folder; let it take its folders from the config')

    def report(self, run: Run, **outcome: Any) -> None:
        if run.ranks.is_main:
            files.write_json(self.plan.outcome_path, outcome)

    def leave(self, run: Run) -> NoReturn:
        """Exits with no closing hook and no checkpoint. Every rank must call."""
        run.ranks.all_gather(None)  # torchrun ends all ranks once one of them exits
        raise Suspended(0)
