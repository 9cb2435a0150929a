"""Skipping a step on MMEngine."""
from __future__ import annotations

from ...recovery.responses import NoOutputs, Responses
from . import internals


class EngineResponses(Responses):
    def _leave_out_step(self) -> None:
        self._replace(self._run.wrapped_model, 'train_step', self._count_without_training)

    def _count_without_training(self) -> NoOutputs:
        for wrapper in internals.wrappers(self._run.runner.optim_wrapper):
            count = internals.backward_count(wrapper)
            count.load_state_dict({name: value + 1 for name, value in count.state_dict().items()})
        return NoOutputs()
