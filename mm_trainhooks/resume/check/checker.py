"""Records the first steps after each save, and compares them when a resume trains them again.

Only the launch that wrote a checkpoint records the steps after it. Two resumes from one file lose
the same state, so comparing them with each other would prove nothing.
"""
from __future__ import annotations

import contextlib
import logging
from collections import deque
from typing import Iterator

import torch

from ...base.devices import on_accelerator
from ...base.text import describe_error
from ...run.events import Listener, Step
from ...run.probe import scaler_of
from ...run.protocol import Run
from ..settings import Settings
from . import comparing
from .comparing import CLOSE, DIFFERS, Verdict
from .record_file import RecordFile
from .steps import Record, StepRecorder

_STEPS = 3
_MOST_STEPS = 16  # while it waits for the first update of an accumulation
_STEPS_KEPT = 24  # the newest save may fail or be rolled back, so earlier ones keep their steps


def usual_noise(run: Run, same_gpu: bool = True) -> comparing.Noise:
    if same_gpu and run.device.type == 'cpu':
        return comparing.ON_A_CPU
    # With cudnn_benchmark each process chooses its own kernels, and half precision rounds more.
    coarse = torch.backends.cudnn.benchmark or any(
        map(scaler_of, (*run.steppers.values(), *run.hooks)))
    return (comparing.ON_A_GPU if same_gpu and on_accelerator(run.device) and not coarse
            else comparing.COARSE)


class ResumeCheck(Listener):
    """It listens to the run only while it has steps to record, so other steps cost nothing."""

    def __init__(self, run: Run, run_id: str, launch: str) -> None:
        self._run, self._launch = run, launch
        self._settings = run.shared(Settings)
        self._steps = max(_STEPS, self._settings.overlap)
        self._file = RecordFile(run.work_dir, run.ranks.rank, run_id, max(_STEPS_KEPT, self._steps))
        self._recorder: StepRecorder | None = None
        # Each with whether it is for the file, and with what RecoveryHook did in it.
        self._unread: deque[tuple[StepRecorder, bool, str]] = deque()
        self._saved_at: int | None = None  # while the steps after that save are recorded
        self._for_the_file = False
        # While a resume is being checked:
        self._before: list[Record] = []
        self._after: list[Record] = []
        self._last_compared = 0
        self._noise = comparing.ON_A_CPU
        self._verdict: Verdict | None = None

    def _listen(self) -> None:
        if self not in self._run.listeners:
            self._run.listen(self)

    def record_next_steps(self) -> None:
        """A checkpoint of the present position is being written."""
        if self._settings.exact:
            self._saved_at = self._run.position.iter
            self._listen()

    def expect(self, launch: str | None, obstacle: str | None, same_gpu: bool) -> None:
        """Every rank calls, after a resume from a checkpoint that `launch` wrote."""
        run = self._run
        before = [] if obstacle else self._file.following(launch, run.position.iter)
        count = min(run.ranks.all_gather(len(before)))
        if count:
            self._before, self._last_compared = before[:count], run.position.iter + count
            self._noise = usual_noise(run, same_gpu)
            self._listen()
        else:
            advice = '' if self._settings.overlap else (
                ". To check the resume after a suspension too, set AutoResumeHook's overlap=2")
            self._say_no_verdict(obstacle or (
                f'no iteration after this checkpoint was recorded before the stop{advice}'))

    def _say_no_verdict(self, reason: str) -> None:
        self._run.say(f'The resume check gives no verdict, because {reason}.')

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        """The check only reports. It must not end a job, whatever its batches or its disk do."""
        try:
            yield
        except Exception as error:
            self._recorder = None
            self._run.warn_once('resume check', 'The resume check could not record an iteration, '
                                f'and training goes on: {describe_error(error)}')

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._for_the_file = self._saved_at is not None
        if self._for_the_file or step.position.iter < self._last_compared:
            with self._harmlessly():
                self._recorder = StepRecorder(run, step)

    def on_step_outputs(self, run: Run, step: Step) -> None:
        if self._recorder is not None:
            with self._harmlessly():
                self._recorder.note_outputs(run, step)

    def on_step_end(self, run: Run, step: Step) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            with self._harmlessly():
                recorder.end(run, step)
                self._unread.append((recorder, self._for_the_file,
                                     self._settings.incidents_at(recorder.iteration)))
        if self._saved_at is not None and run.position.iter - self._saved_at >= (
                max(self._steps, _MOST_STEPS) if run.gradients_pending else self._steps):
            self._saved_at = None
        self._read(wait=False)
        if self._before:
            self._compare(final=False)
        if not (self._before or self._unread or self._saved_at is not None):
            run.unlisten(self)

    def _read(self, wait: bool) -> None:
        while self._unread:
            recorder, for_the_file, incidents = self._unread.popleft()
            with self._harmlessly():
                if not wait and not recorder.is_ready:
                    self._unread.appendleft((recorder, for_the_file, incidents))
                    return
                record = {**recorder.read(), 'incidents': incidents}
                if record['iteration'] <= self._last_compared:
                    self._after.append(record)
                if for_the_file:
                    self._file.add(self._launch, record)

    def _compare(self, final: bool) -> None:
        """Every rank calls. The status follows each step, since the launch may end at any."""
        run = self._run
        done = run.position.iter >= self._last_compared and not any(
            recorder.iteration <= self._last_compared for recorder, _, _ in self._unread)
        ranks = run.ranks.gather((self._before, self._after, done))
        if run.ranks.is_main:
            before, after, dones = zip(*ranks)
            with self._harmlessly():
                self._verdict = comparing.compare(before, after, self._noise)
            word = run.status_fields['resume_check'] = self._verdict and self._verdict.word
            final = final or all(dones) or word == DIFFERS
        if run.ranks.share(final):
            self._conclude()

    def _conclude(self) -> None:
        self._before, self._after, self._last_compared = [], [], 0
        run, verdict = self._run, self._verdict
        if verdict is None:
            self._say_no_verdict('no iteration was trained twice in the same way: the launch ended '
                                 'first, or RecoveryHook changed the first one')
        elif verdict.word == DIFFERS:
            run.say(f'Resume check: differs, first in iteration {verdict.first} on rank '
                    f'{verdict.rank}: {verdict.what}. Unless the code or the data was changed, the '
                    'resume has lost some state, such as a global variable or a closure. Training '
                    'goes on. `mm-trainhooks verify` can look for the cause.', logging.WARNING)
        else:
            steps = (f'Iteration {verdict.first}' if verdict.first == verdict.last
                     else f'Iterations {verdict.first} to {verdict.last}')
            run.say(f'Resume check: {verdict.word}. {steps} had the same ' + (
                'samples and learning rates as before the stop. The losses and weights differ no '
                'more than kernels that are not deterministic explain.' if verdict.word == CLOSE
                else 'samples, learning rates and losses as before the stop.'))

    def on_end(self, run: Run) -> None:
        self._read(wait=True)
        if self._before:
            self._compare(final=True)

    on_suspend = on_end

    def on_error(self, run: Run, error: BaseException) -> None:
        self._read(wait=False)
        if self._before and self._verdict is not None:
            self._conclude()
