"""Digests of all that goes into a step and comes out of it, for comparing two runs."""
from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import torch

from ...base.contents import checksum, digest, digests, tensors_in
from ...data import pipelines
from ...resume.check.steps import StepRecorder
from ...run.events import Listener, Step
from ...run.protocol import Run
from ..module_calls import Call, CallTracer
from . import attributes
from .transform_trace import TransformTrace


def trace_path(folder: Path, rank: int) -> Path:
    return folder / f'steps_{rank}.jsonl'


class _CallChecksums(CallTracer):
    """In order: what tells an event from the others, who computed its tensors, and their sum."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self.events: list[tuple[str, str, str, int]] = []

    def enter(self, call: Call, arguments: dict[str, Any]) -> None:
        self._note(f'into {call.key}', call.caller or call, arguments)

    def leave(self, call: Call, result: Any) -> None:
        self._note(f'from {call.key}', call, result)

    def _note(self, event: str, author: Call, value: Any) -> None:
        sums = [checksum(tensor) for _, tensor in tensors_in(value)]
        if sums:
            self.events.append((event, author.name, str(author), sum(sums)))


def _weights(run: Run) -> dict[str, str]:
    return {name if label == 'model' else f'{label}:{name}': digest(value)
            for label, module in run.state.modules().items()
            for name, value in module.state_dict().items()}


class StepTrace(Listener):
    """Appends a line for each step to this rank's file in `folder`.

    The line has the resume check's record, and digests of the whole batch and of all weights.
    """

    def __init__(self, folder: Path, follow_calls: bool) -> None:
        self._folder = folder
        self._follow_calls = follow_calls
        self._record: dict[str, Any] = {}
        self._tracer: _CallChecksums | None = None
        self._first = True
        self._watching = contextlib.ExitStack()

    def on_ready(self, run: Run) -> None:
        self._untrained = attributes.snapshot(run)

    def on_epoch_ready(self, run: Run) -> None:
        pipelines.watch(run.loader.dataset, TransformTrace(self._folder))

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._recorder = StepRecorder(run, step)
        self._record = {
            'first_of_launch': self._first,
            'epoch': step.position.epoch,
            'inner_iter': step.position.inner_iter,
            'batch': digests(step.batch),
            'weights_before': _weights(run),
            'attributes_before': attributes.snapshot(run)}
        if not step.position.iter:
            self._record['attributes_untrained'] = self._untrained
        elif self._first and self._follow_calls:
            self._record['scratch'] = self._watching.enter_context(attributes.scratch_of(run))
        self._first = False

    def on_phase(self, run: Run, phase: str) -> None:
        if phase == 'step' and 'calls' not in self._record:
            self._record['calls'] = []
            if self._follow_calls:
                self._tracer = _CallChecksums(run.model)
                self._record['calls'] = self._tracer.events
                self._tracer.start()

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self._stop_tracer()
        self._recorder.note_outputs(run, step)

    def on_step_end(self, run: Run, step: Step) -> None:
        self._watching.close()
        self._recorder.end(run, step)
        summary = self._recorder.read()
        self._record.update(
            summary=summary, indices={'the indices': summary['indices']},
            # As text, so that a NaN equals itself.
            **{key: {name: repr(value) for name, value in summary[key].items()}
               for key in ('rates', 'losses')},
            weights=_weights(run), attributes=attributes.snapshot(run))
        with open(trace_path(self._folder, run.ranks.rank), 'a') as trace:
            trace.write(json.dumps(self._record) + '\n')

    def on_close(self, run: Run) -> None:
        self._watching.close()
        self._stop_tracer()

    def _stop_tracer(self) -> None:
        if self._tracer is not None:
            self._tracer.stop()
            self._tracer = None
