from __future__ import annotations

import re
from typing import Sequence

from ..base import arguments
from ..run.events import Listener
from ..run.protocol import Run
from ..sanity.inspector import CHECKS, Inspector


class SanityCheckHook(Listener):
    """Names mistakes that crash nothing and cost accuracy. It changes nothing about training.

    Args:
        interval: Iterations between two comparisons of the ranks' weights.
        strict: Raise an error on a finding, instead of only warning.
        ignore: The names of checks to leave out. Each finding shows the name of its check.
    """

    def __init__(self, interval: int = 500, strict: bool = False,
                 ignore: str | Sequence[str] | None = ()) -> None:
        self.interval = arguments.whole_number('interval', interval)
        self.strict = arguments.flag('strict', strict)
        self.ignore = _check_names(ignore)

    def on_setup(self, run: Run) -> None:
        run.shared(Inspector).configure(self.interval, self.strict, self.ignore)


def _check_names(given: object) -> list[str]:
    items = given if isinstance(given, (list, tuple, set, frozenset)) else [given or '']
    words = [word for item in items for word in re.findall(
        r'[^,\s]+', arguments.text('ignore', item, 'schedule').replace('-', '_'))]
    return [arguments.choice('ignore', word, list(CHECKS)) for word in words]
