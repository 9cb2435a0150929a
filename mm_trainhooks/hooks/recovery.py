from __future__ import annotations

import math
import numbers
from typing import Any, Mapping

from ..base import arguments
from ..recovery.budgets import Budgets
from ..recovery.recoverer import Recoverer
from ..run.events import Listener
from ..run.protocol import Run
from .auto_resume import AutoResumeHook


class RecoveryHook(Listener):
    """Gets past bad samples, failing steps, divergences and failing metrics, reproducibly.

    Args:
        max_samples: How many different samples may be replaced. By default that is 5% of the
            dataset, but at least 5 and at most 100.
        max_steps: How many steps may be skipped; also how many updates may be dropped, and how
            many scores may be missing.
        max_rollbacks: How often the run may go back to an earlier checkpoint.
        spike: Go back when the loss stays at this multiple of its recent level. None never does.
    """

    def __init__(self, max_samples: int | None = None, max_steps: int = 20, max_rollbacks: int = 3,
                 spike: float | None = 4.0) -> None:
        self.max_samples = None if max_samples is None else arguments.whole_number(
            'max_samples', max_samples, least=0)
        self.max_steps = arguments.whole_number('max_steps', max_steps, least=0)
        self.max_rollbacks = arguments.whole_number('max_rollbacks', max_rollbacks, least=0)
        factor = arguments.unquoted(spike)
        if factor is not None and not (
                isinstance(factor, numbers.Real) and 1 < float(factor) < math.inf):
            raise ValueError(f'spike={spike!r} is not allowed; give a number above 1, such as 4.0, '
                             'or None without quotes')
        self.spike = None if factor is None else float(factor)
        self._recoverer: Recoverer | None = None

    def on_setup(self, run: Run) -> None:
        if run.find(Recoverer) is not None:
            raise ValueError('The config has RecoveryHook twice; keep one.')
        if not any(isinstance(hook, AutoResumeHook) for hook in run.hooks):
            AutoResumeHook().on_setup(run)
        self._recoverer = run.shared(Recoverer)
        self._recoverer.configure(Budgets(self.max_samples, self.max_steps, self.max_rollbacks),
                                  self.spike)

    def state_dict(self) -> dict[str, Any]:
        return self._recoverer.state_dict() if self._recoverer else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._recoverer and state:
            self._recoverer.load_state_dict(state)
