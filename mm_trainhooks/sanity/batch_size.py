"""Finds a total batch that does not fit the learning rate."""
from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ..checkpoints import config_diff
from ..checkpoints.format import ResumeMeta
from ..checkpoints.reading import read_meta
from ..resume.resumer import Resumer
from ..run.protocol import Run
from .check import Check
from .recipe import Recipe


class _TotalBatch:
    """The samples in one update. `size` is 0 where the loader does not tell."""

    def __init__(self, run: Run) -> None:
        self._recipe = run.shared(Recipe)
        each, accumulation = self._recipe.batch_size or 0, self._recipe.accumulation
        self._per_step = each * run.ranks.size
        self.size = int(self._per_step * accumulation)
        self._factors = ' x '.join([
            f'{each} samples', f'{run.ranks.size} rank{"s" * (run.ranks.size > 1)}',
            *[f'{accumulation} accumulated steps'] * (accumulation > 1)])

    def __str__(self) -> str:
        return f'{self.size} ({self._factors})'

    def way_to(self, wanted: int) -> str:
        steps, rest = divmod(wanted, self._per_step)
        if rest:
            return (f'No accumulation gives {wanted} with {self._per_step} samples in a step, so '
                    'change the batch size')
        return f'To get {wanted}, set {self._recipe.accumulation_setting.format(steps)}'


class BatchSize(Check):
    name = 'batch_size'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        scaling = self.run.shared(Recipe).setting('auto_scale_lr') or {}
        base, total = scaling.get('base_batch_size'), _TotalBatch(self.run)
        if base and total.size not in (0, base) and not scaling.get('enable'):
            self.found['base'] = (
                f'The total batch is {total}, but the learning rate is meant for '
                f'base_batch_size={base}, and auto_scale_lr is off. So the rate is too '
                f'{"high" if total.size < base else "low"} for this batch. {total.way_to(base)}, '
                'or set auto_scale_lr.enable=True. If you have already adapted the rate, set '
                f'base_batch_size={total.size}.')


class ResumedBatchSize(Check):
    """The run's record keeps the total batch with which the present rate was first used."""

    name = 'resumed_batch_size'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        total = _TotalBatch(self.run)
        rate = max((float(group.get('initial_lr', group.get('lr')) or 0)
                    for optimizer in self.run.optimizers for group in optimizer.param_groups),
                   default=0)
        if not total.size or not 0 < rate < math.inf:
            return
        now: dict[str, Any] = {'total': total.size, 'rate': rate}
        before = self.launch.stored.get('batch') or self._batch_of_checkpoint() or now
        if before['total'] != total.size and math.isclose(before['rate'], rate):
            self.found['resume'] = (
                f'This run began with a total batch of {before["total"]}, and it goes on with '
                f'{total} at the same learning rate. That is no longer the same recipe. '
                f'{total.way_to(before["total"])}, or scale the learning rate by '
                f'{total.size / before["total"]:.3g}.' + (
                    " A stock resume keeps the checkpoint's rate; AutoResumeHook applies a new one."
                    * (not self.run.resumes_itself)))
        self.launch.stored['batch'] = before if self.found else now

    def _batch_of_checkpoint(self) -> dict[str, Any] | None:
        """Serves a run that comes from another work dir, or did not have this hook."""
        resumer = self.run.find(Resumer)
        path = resumer.choice.path if resumer and self.run.resumed else None
        meta = read_meta(Path(path)) if path and Path(path).is_file() else {}
        stamp, config = ResumeMeta.of(meta, path), meta.get(self.run.state.config_key)
        if not (stamp and stamp.base_rates and stamp.geometry.get('batch_size') and config):
            return None
        if stamp.geometry['world_size'] == self.run.ranks.size and not config_diff.edits(
                config, self.run.config_text):
            return None  # only a hook can have changed the batch
        return {'total': ((stamp.geometry['batch_size'] or 1) * (stamp.geometry['world_size'] or 1)
                          * self.run.shared(Recipe).accumulation_in(config)),
                'rate': max(rate for rate, _ in stamp.base_rates)}
