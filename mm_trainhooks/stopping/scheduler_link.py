"""The run's dealings with its cluster: the time left, and requeueing."""
from __future__ import annotations

import math
import os
import time

from ..base.arguments import describe_duration
from ..base.process import process_start
from ..resume.settings import Settings
from ..run.protocol import Run
from . import clusters, torchrun
from .deadline import Deadline

MOST_LAUNCHES_WITHOUT_PROGRESS = 3
# Schedulers count in whole seconds, on another clock, and requeueing takes time too.
_CLUSTER_MARGIN_SECONDS = 10
_FIRST_RETRY_SECONDS = 30


class SchedulerLink:
    """Every rank builds one; only `wants_stop` is for ranks other than 0."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._settings = run.shared(Settings)
        # Without automatic resuming, a requeued job would start over for ever.
        self.cluster = clusters.detect() if self._settings.automatic else None
        self.deadline = Deadline()
        self._process_start = process_start()
        self._cluster_end: float | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._retry_at = math.inf
        self._requeues = self.cluster is not None
        if run.ranks.is_main:
            self._learn_end()
            self._check_cluster()

    def _check_cluster(self) -> None:
        if self.cluster is None:
            return
        try:
            self.cluster.check()
        except clusters.RequeueError as error:
            self._requeues, advice = False, ''
            if isinstance(error, clusters.UnreachableError):
                advice = (' That is left to `mm-trainhooks run`, if it is outside the container.'
                          if os.environ.get('MM_TRAINHOOKS_RUN') else
                          ' To have it requeued from outside the container, start that with '
                          '`mm-trainhooks run --`, as tools/train.sbatch does.')
            self._run.warn(f'{self.cluster.name} will not be requeued from here: {error}.{advice}')

    def _learn_end(self) -> None:
        limit = self._settings.time_limit
        self.deadline.end = None
        if limit is not None:
            self.deadline.tighten(self._process_start + limit,
                                  f'time_limit={describe_duration(limit)} is nearly up')
        if self.cluster is None:
            return
        self._cluster_end = self.cluster.end_time() or self._cluster_end
        self._retry_at = math.inf
        if self._cluster_end is None:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds *= 2
        elif self._cluster_end < math.inf:
            self.deadline.tighten(self._cluster_end - _CLUSTER_MARGIN_SECONDS,
                                  f'the time limit of {self.cluster.name} is nearly up')

    def describe(self) -> list[str]:
        parts = [f'requeues through {self.cluster.name}'] if self.cluster and self._requeues else []
        if self.deadline.end is not None:
            left = describe_duration(max(self.deadline.end - time.time(), 0))
            parts.append(f'suspends within {left}')
        return parts + torchrun.describe()

    def time_is_up(self, steps: int, save_seconds: float, other_seconds: float = 0) -> bool:
        if time.monotonic() < self._retry_at and not self.deadline.near(
                steps, save_seconds, other_seconds):
            return False
        self._learn_end()  # an administrator may have extended the job
        return self.deadline.near(steps, save_seconds, other_seconds)

    def wants_stop(self, iteration: int) -> bool:
        return (self.cluster is not None and iteration % self._settings.cluster_interval == 0
                and self.cluster.wants_stop())

    def requeue(self, checkpoint: str | None, launches_without_progress: int,
                most: int = MOST_LAUNCHES_WITHOUT_PROGRESS) -> dict[str, bool]:
        """Returns what `status.json` says of it."""
        if self.cluster is None:
            return {'requeued': False}
        logger = self._run.logger
        try:
            if launches_without_progress >= most:
                raise clusters.RequeueError(
                    f'{launches_without_progress} launches in a row have made no progress')
            self.cluster.requeue(checkpoint)
        except clusters.RequeueError as error:
            logger.warning('%s is not requeued: %s.', self.cluster.name, error)
            return {'requeued': False,
                    'wants_requeue': isinstance(error, clusters.UnreachableError)}
        logger.info('%s is requeued.', self.cluster.name)
        return {'requeued': True}
