"""Decides what a rise of the loss means for the run."""
from __future__ import annotations

import functools
import re
from typing import Any, Mapping, NamedTuple

from ..base.contents import digest
from ..checkpoints import config_diff
from ..run.events import Step
from ..run.protocol import Run
from . import ledger, rollback
from .ledger import Ledger
from .loss_watch import LossWatch, Rise, Update

# Config keys that bear on what the loss measures. Others, such as the rate, may cause a divergence.
_OF_THE_LOSS = re.compile(r'model|data|train_|.*cumulative')


class Alarm(NamedTuple):
    """The launch has to end, so that the next one goes back."""

    rise: Rise
    needless: bool  # an earlier rollback was, and the ledger has it lifted already


@functools.lru_cache(maxsize=1)
def _recipe(config_text: str) -> str:
    return digest({key: value for key, value in config_diff.flatten(config_text).items()
                   if _OF_THE_LOSS.match(key)})


class DivergenceGuard:
    """Every rank must note the same updates."""

    def __init__(self, run: Run, record: Ledger, spike: float | None) -> None:
        self._run, self._ledger = run, record
        self._watch = None if spike is None else LossWatch(spike)
        if self._watch and len(run.optimizers) > 1:
            self._watch = None
            run.say('RecoveryHook does not watch for a rising loss: with several optimizers, as '
                    "in a GAN, one loss may rise with another's progress.")

    def note(self, step: Step, loss: float, stride: int) -> Alarm | None:
        """`stride` is the number of iterations in an update."""
        run, watch, iteration = self._run, self._watch, step.position.iter + 1
        if watch is None:
            return None
        outputs = step.outputs if isinstance(step.outputs, Mapping) else {}
        rate = run.optimizers[0].param_groups[0].get('lr')
        rise = watch.note(Update(iteration, loss, rate if isinstance(rate, float) else 0.0,
                                 run.by_epoch and step.position.inner_iter < stride),
                          outputs.get('log_vars', outputs))
        if rise is not None:
            reason, needless = run.ranks.decide(lambda: self._explain(watch, rise, stride))
            if needless:
                return Alarm(rise, True)
            if reason is None:
                watch.hold(rise)
            else:
                run.say(f'RecoveryHook: {rise}. That is taken for its new level, because {reason}.')
                watch.accept(rise)
        lasting = watch.is_holding and watch.lasting(
            0 if iteration == run.max_iters else rollback.probation(run, stride))
        return Alarm(lasting, False) if lasting else None

    def _explain(self, watch: LossWatch, rise: Rise, stride: int) -> tuple[str | None, bool]:
        """Returns why the rise is no divergence, and whether a rollback was lifted for that."""
        found, reason = self._ledger.found, 'going back did not prevent it, so the data causes it'
        if rollback.met_again(found, rise, stride, ledger.ACCEPTED):
            return reason, False
        if rise.at_once and rollback.met_again(found, rise, stride, ledger.ACTIONS['divergence']):
            with self._ledger.editing() as incidents:
                return reason, rollback.take_back(self._run, incidents, rise, stride)
        return watch.explain(rise), False

    def onset(self, failing_since: int) -> int:
        return self._watch.began_to_rise(failing_since) if self._watch else failing_since

    def state_dict(self) -> dict[str, Any]:
        return {'losses': self._watch and self._watch.state_dict(),
                'recipe': _recipe(self._run.config_text)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._watch or not state['losses']:
            return
        if state.get('recipe') in (None, _recipe(self._run.config_text)):
            self._watch.load_state_dict(state['losses'])
        else:
            self._run.say("RecoveryHook learns the loss's level anew, because the config of the "
                          'model or of the data was edited.')
