from typing import Any

from ...diagnosis.scalars import ScalarLog


class LegacyScalarLog(ScalarLog):
    def __init__(self, run: Any) -> None:
        self._runner = run.runner

    def record(self, name: str, value: float) -> None:
        self._runner.log_buffer.update({name: value})

    def record_seldom(self, name: str, value: float) -> None:
        buffer = self._runner.log_buffer
        buffer.val_history[name], buffer.n_history[name] = [value], [1]
