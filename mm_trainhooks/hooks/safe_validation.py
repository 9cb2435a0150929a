from __future__ import annotations

from ..base import arguments
from ..run.events import Listener
from ..run.protocol import Run
from ..validation.precheck import Precheck
from ..validation.scorer import Scorer


class SafeValidationHook(Listener):
    """Keeps validation from stalling or ending a run.

    Args:
        background: Compute the metrics in another process, while training goes on.
        precheck: How many validation batches are tried before training. 0 tries none.
    """

    def __init__(self, background: bool = True, precheck: int = 2) -> None:
        self.background = arguments.flag('background', background)
        self.precheck = arguments.whole_number('precheck', precheck, least=0)

    def on_prepare(self, run: Run) -> None:
        """Later than the set-up, so that at a safe point a stop comes before a wait for scores."""
        if run.find(Scorer) is not None:
            raise ValueError('The config has SafeValidationHook twice; keep one.')
        counts = set(run.ranks.all_gather(sum(each is not None for each in run.val_loaders)))
        if len(counts) > 1:
            run.say('SafeValidationHook does nothing, because only some ranks validate.')
        if len(counts) > 1 or counts == {0}:
            return
        scorer = run.provide(Scorer(run, self.background))
        run.listen(scorer)
        if self.precheck:
            run.listen(Precheck(scorer, self.precheck))
