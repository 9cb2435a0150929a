from __future__ import annotations

import math
import numbers
import os
import re
from pathlib import Path
from typing import Any

from ..base import arguments, files
from ..checkpoints import store
from ..checkpoints.format import BEST_MODEL, LAST_MODEL, MODEL_FOLDER
from ..checkpoints.metric_rule import rule_for
from ..checkpoints.snapshot import on_cpu
from ..resume.collector import NonFiniteError
from ..resume.resumer import Resumer
from ..run.events import Listener
from ..run.protocol import Run


class CheckpointSaver(Listener):
    """Keeps ``model/model_last.pth``, ``model/model_best.pth`` and ``model/epoch_N.pth``.

    They are written after an epoch and its validation. Where the schedule counts iterations,
    each validation takes the place of an epoch, and the numbered files are ``iter_N.pth``.

    Args:
        save_freq: Also keep a numbered file every so many epochs.
        metric: The validation metric that picks the best; by default, the first reported.
        rule: ``'greater'`` or ``'less'``; by default, inferred from the metric's name.
    """

    def __init__(self, save_freq: int | None = None, metric: str | None = None,
                 rule: str | None = None) -> None:
        self.save_freq = (None if save_freq is None
                          else arguments.whole_number('save_freq', save_freq))
        self.metric = None if metric is None else arguments.text('metric', metric, 'accuracy')
        self.rule = None if rule is None else arguments.choice('rule', rule, ('greater', 'less'))
        if self.metric is not None and self.rule is None and rule_for(self.metric) is None:
            raise ValueError(f"metric={metric!r} doesn't say whether more is better; add "
                             "rule='greater' or rule='less'")
        self._state: dict[str, Any] = {'best_score': None, 'best_of': None, 'owed': [], 'rounds': 0}
        self._problem: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = {**self._state, **state}

    def on_setup(self, run: Run) -> None:
        run.shared(Resumer)

    def on_start(self, run: Run) -> None:
        if run.ranks.is_main:
            files.remove_partials(run.work_dir / MODEL_FOLDER)

    def _owe(self, *names: str) -> None:
        self._state['owed'] = list(dict.fromkeys([*self._state['owed'], LAST_MODEL, *names]))

    def _round_ends(self, number: int, name: str) -> None:
        self._owe(*([name] if self.save_freq and number % self.save_freq == 0 else []))

    def on_epoch_end(self, run: Run) -> None:
        if run.by_epoch:
            self._round_ends(run.position.epoch, f'epoch_{run.position.epoch}.pth')

    def on_validation_end(self, run: Run, metrics: dict[str, Any]) -> None:
        if not run.by_epoch:
            self._state['rounds'] += 1
            self._round_ends(self._state['rounds'], f'iter_{run.position.iter}.pth')
        if self._takes_as_best(run, metrics):
            self._owe(BEST_MODEL)

    def on_scores_deferred(self, run: Run, folder: Path) -> None:
        """The weights are saved as usual, and are kept in `folder` in case they prove the best."""
        self._owe(self._candidate(folder))

    def on_late_scores(self, run: Run, metrics: dict[str, Any], folder: Path) -> None:
        name, owed = self._candidate(folder), self._state['owed']
        best = self._takes_as_best(run, metrics)
        if name in owed:  # nothing was trained since the validation
            self._state['owed'] = [each for each in owed if each != name] + [BEST_MODEL] * best
        # After a resume the scores may come again, and then the file is in its place already.
        elif best and run.ranks.is_main and (folder / BEST_MODEL).is_file():
            target = run.work_dir / MODEL_FOLDER / BEST_MODEL
            try:
                run.shared(Resumer).owner.make_room(target)
                store.duplicate(folder / BEST_MODEL, target)
            except OSError as error:
                run.logger.error('%s could not be saved: %s', BEST_MODEL, error)
            else:
                run.say(f'Saved {BEST_MODEL} in {target.parent}.')

    @staticmethod
    def _candidate(folder: Path) -> str:
        """Relative to the model folder, which lies in the work dir as `folder`'s parent does."""
        return os.path.join(os.pardir, folder.parent.name, folder.name, BEST_MODEL)

    def _takes_as_best(self, run: Run, metrics: dict[str, Any]) -> bool:
        best, problem = run.ranks.decide(lambda: self._new_best(run, metrics))
        if best is not None:
            self._state['best_score'], self._state['best_of'] = best
        elif problem:
            self._problem = problem
            self._owe()
        return best is not None

    def _new_best(self, run: Run, metrics: dict[str, Any]) -> tuple[Any, str | None]:
        """A score that is the best so far, with its name and rule, and what is wrong, if any."""
        scores = {name: float(value) for name, value in metrics.items()
                  if isinstance(value, numbers.Real) or getattr(value, 'ndim', None) == 0}
        if not scores:
            return None, None
        names = [self.metric] if self.metric in scores else [
            name for name in scores if self.metric is None
            or f'/{name}'.lower().endswith(f'/{self.metric}'.lower())]
        if self.metric is not None and len(names) != 1:
            return None, (f'metric={self.metric!r} names {len(names)} of the validation results; '
                          f'use one of {", ".join(scores)}')
        old = self._state['best_of']
        name = old[0] if old and self.metric is None else str(names[0])
        if name not in scores:
            run.warn(f'This validation has no {name!r}, by which CheckpointSaver picks the best '
                     'model, so it does not count. To pick by another score, set metric.')
            return None, None
        rule, score, best = self.rule or rule_for(name), scores[name], self._state['best_score']
        if rule is None:
            run.warn(f'CheckpointSaver keeps no best model: set metric and rule, because '
                     f"{name!r} doesn't say whether more is better.")
            return None, None
        if math.isnan(score):
            return None, None
        if old and tuple(old) != (name, rule):
            run.shared(Resumer).owner.make_room(run.work_dir / MODEL_FOLDER / BEST_MODEL,
                                                re.sub(r'\W', '_', old[0]))
        elif best is not None and not (score > best if rule == 'greater' else score < best):
            return None, None
        run.say(f'Best {name} so far: {score:.6g} ({rule} is better).')
        return (score, (name, rule)), None

    def on_safe_point(self, run: Run, between_steps: bool) -> None:
        if self._state['owed'] and not run.validation_pending:
            self._write(run)

    def on_end(self, run: Run) -> None:
        self._owe()
        self._write(run)

    def _write(self, run: Run) -> None:
        names, self._state['owed'] = self._state['owed'], []
        run.enter_phase('saving')
        resumer = run.shared(Resumer)
        checkpoint = resumer.collector.collect()

        def write() -> None:
            assert checkpoint is not None
            first, *others = (Path(os.path.normpath(run.work_dir / MODEL_FOLDER / name))
                              for name in names)
            shown = ', '.join(name for name in names if not name.startswith(os.pardir))
            try:
                resumer.owner.write(resumer.collector.finish(on_cpu(checkpoint)), first, *others)
            except (NonFiniteError, OSError) as error:
                run.logger.error('%s could not be saved: %s', shown, error)
            else:
                run.say(f'Saved {shown} in {first.parent}.')

        run.ranks.decide(write)
        if self._problem:
            raise ValueError(self._problem)
