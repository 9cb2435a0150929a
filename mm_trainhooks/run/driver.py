"""Follows a stack's training loop from outside, and turns it into a run's events.

It sees the loop at two places that every loop has, a user's subclass too: `runner.call_hook`,
and the loader. A request for the next batch means that the last iteration is wholly over.
"""
from __future__ import annotations

import contextlib
import logging
import sys
from abc import abstractmethod
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn

from torch.utils.data import DataLoader

from ..base import known_classes as known
from . import Suspended, UnsupportedError
from .batches import LoaderIterator
from .events import Listener, Position, Step
from .protocol import Run

CallHooks = Callable[[], None]
_LEFT_OFF = '_mm_trainhooks_left_off'


class LeaveLoop(BaseException):
    """Unwinds the loop when training is over early. No `except Exception` may catch it."""


class Paused(BaseException):
    """Unwinds the loop after `runner.step()`; the loop is entered again for the next one."""


class Driver(Run):
    def __init__(self, work_dir: Path, logger: logging.Logger, by_epoch: bool,
                 loop_name: str) -> None:
        super().__init__(work_dir, logger, by_epoch)
        self.left_off = getattr(self.runner, _LEFT_OFF, None)
        self.stage: str | None = None  # whose hooks are running
        self.started = self.ended = self.closed = self.paused = False
        self.pause_after_step = False
        self.last_outputs: Any = None
        self._loop_name = loop_name
        self._epoch_open = False
        self._stepped = False
        # While the loggers are given the scores of an earlier validation: where that one was.
        self.late_position: Position | None = None

    # What a stack adds.

    @abstractmethod
    def _set_counters(self, iteration: int, epoch: int) -> None: ...

    @abstractmethod
    def _validate_now(self) -> None:
        """Run the validation that the checkpoint left pending."""

    def _before_fetch(self) -> None:
        """The loop has asked for a batch."""

    def _epoch_exhausted(self) -> None:
        """The last batch is trained, and the end-of-epoch hooks are next."""

    # Start and end.

    def open(self) -> None:
        self._take_position()
        for hook in self.hooks:
            if isinstance(hook, Listener):
                self.listen(hook)
        with self.guard():
            if not isinstance(self.loader, DataLoader):
                self.refuse(f'its loader, a {type(self.loader).__name__}, is no torch DataLoader')
            self.emit('on_setup')
            self.emit('on_prepare')

    def start(self) -> None:
        self.started = True
        vars(self.runner).pop(_LEFT_OFF, None)
        if not self.resumes_itself:
            self._take_position()
            self.resumed = self.position.iter > 0
        self.batches.attach(self.loader, self._iterate_training)
        for loader in self.val_loaders:
            if isinstance(loader, DataLoader):
                self._watch_validation_loader(loader)
        self.emit('on_start')

    def _take_position(self) -> None:
        iteration, epoch = self.runner.iter, self.runner.epoch
        self.position = Position(iteration, epoch, 0 if self.by_epoch else iteration)

    def replay_missed_switches(self) -> None:
        for hook in self.hooks if self.max_epochs else ():
            for find_epoch in known.entries(known.SWITCHES[self.stack], hook):
                epoch = find_epoch(hook, self.max_epochs or 0)
                if 0 <= epoch < self.position.epoch:
                    self.call_as_at(hook, 'before_train_epoch', Position(self.position.iter, epoch))

    def call_as_at(self, hook: Any, stage: str, position: Position) -> None:
        self._set_counters(position.iter, position.epoch)
        self.call(stage, lambda: getattr(hook, stage)(self.runner))
        self._sync_counters()

    def _sync_counters(self) -> None:
        self._set_counters(self.position.iter, self.position.epoch)

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f'mm_trainhooks cannot follow {self._loop_name}: {reason}.')

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except (LeaveLoop, Paused):
            raise
        except BaseException as error:
            suspended = isinstance(error, Suspended)
            if self.started:
                setattr(self.runner, _LEFT_OFF, 'suspended' if suspended else 'failed')
            try:
                if not self.closed and not suspended:
                    self.emit('on_error', error)
            finally:
                self.close()
            raise

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.enter_phase('paused' if paused else 'hooks')
        self.emit('on_pause', paused)

    def cancel(self) -> NoReturn:
        self.cancelled = True
        raise LeaveLoop

    def end(self) -> None:
        if not self.ended and not self.nothing_to_do:
            self.step = None
            self.emit('on_before_end')
            self.ended = True
            self.emit('on_end')
            self.enter_phase('hooks')

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.batches.close()
        with contextlib.ExitStack() as cleanup:  # in reverse, and all of it even if some raises
            cleanup.callback(self.patches.undo)
            for listener in self.listeners:
                cleanup.callback(listener.on_close, self)
            for feed in self.batches.feeds.values():
                cleanup.callback(feed.detach)

    def flush_logs(self) -> None:
        for stream in (*self.logger.handlers, sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()

    # The stages of the stack's hooks.

    def call(self, stage: str, hooks: CallHooks) -> None:
        outer, self.stage = self.stage, stage
        try:
            hooks()
        finally:
            self.stage = outer

    def begin_training(self, hooks: CallHooks) -> None:
        hooks()
        self.emit('on_ready')
        if self.by_epoch and not self.position.inner_iter:
            self._catch_up_on_validation()

    def _catch_up_on_validation(self) -> None:
        if self.validation_pending:
            self._validate_now()
            if self._epoch_open and not self.validation_pending:
                self.safe_point()  # the one that followed this validation's iteration

    def begin_epoch(self, hooks: CallHooks) -> None:
        if self._epoch_open:
            return  # the loop was entered again after a pause
        self.safe_point()
        self.enter_phase('hooks')
        self.emit('on_epoch_begin')
        hooks()
        self._epoch_open = True
        self.batches.attach(self.loader, self._iterate_training)  # a hook may have replaced it
        self.batches.order.follow(self.loader)
        self.emit('on_epoch_ready')
        self._catch_up_on_validation()

    def end_epoch(self, hooks: CallHooks) -> None:
        self._epoch_open = self._stepped = False
        self.step = None
        if self.by_epoch:
            self.position = Position(self.position.iter, self.position.epoch + 1, 0)
        self.batches.order.end(self.position.epoch if self.by_epoch else None)
        self.enter_phase('hooks')
        self.emit('on_epoch_end')
        hooks()
        self.emit('on_between_epochs')

    def begin_step(self, hooks: CallHooks, batch: Any) -> None:
        if self.resumes_itself:
            if self.step is None:
                self.refuse('it trains on a batch that it did not just take from its loader')
            if self.runner.iter != self.position.iter:
                self.refuse(f'it counts {self.runner.iter} iterations where '
                            f'{self.position.iter} were trained')
        step = self.step = self.step or Step(self.position)
        step.batch = batch
        self.enter_phase('hooks')
        self.emit('on_step_begin', step)
        hooks()
        self.enter_phase('step')

    def end_step(self, hooks: CallHooks, outputs: Any) -> None:
        step = self.step = self.step or Step(self.position)
        step.outputs = outputs
        self.enter_phase('hooks')
        self.emit('on_step_outputs', step)
        self.position = self.position.advanced()
        hooks()
        self.emit('on_step_end', step)
        self.step, self._stepped = None, True
        self.last_outputs = outputs if self.pause_after_step else None

    def safe_point(self, between_steps: bool = False) -> None:
        self.emit('on_safe_point', between_steps)

    def begin_validation(self, save: bool = True) -> None:
        if save:
            self.validation_pending = True
            self.safe_point()
        self.validating = True
        self.enter_phase('validation')
        self.emit('on_validation_begin')

    def end_validation(self, metrics: dict[str, Any]) -> None:
        if self.validating:
            self.validating = self.validation_pending = False
            self.emit('on_validation_end', metrics)
            self.enter_phase('hooks')

    # The loaders.

    def training_batches(self, running: Iterator[Any] | None = None) -> Iterator[Any]:
        """`running` is an iterator that the loop started before we came."""
        self.batches.order.begin(self.loader, running)
        return LoaderIterator(self._next_batch, self.loader)

    def follow_replaced_loader(self) -> Iterator[Any]:
        """A hook has put another loader or iterator into an iteration-based loop."""
        for feed in self.batches.feeds.values():
            if feed.loader not in self.val_loaders:
                feed.stop_workers()
        self.batches.attach(self.loader, self._iterate_training)
        self.batches.order.move_to(self.loader)
        if self.batches.seeds:
            self.not_exact('a hook replaced the loader inside an iteration, which a resume does '
                           'not repeat')
        return self.training_batches()

    def _iterate_training(self) -> Iterator[Any]:
        if self.stage is None and not self.validating:
            return self.training_batches()
        # A hook's own pass over the training data, as for precise BatchNorm statistics.
        return (fetched.batch
                for fetched in self.batches.side_pass(self.loader, 'side', self.position.iter))

    def _next_batch(self) -> Any:
        """The safe point between steps: a job that is asked to stop saves and exits in here."""
        self._before_fetch()
        if self.step is not None and self.resumes_itself:
            self.refuse('it takes more than one batch from its loader for an iteration')
        if self._stepped:
            self._stepped = False
            self.safe_point(between_steps=True)
            if self.pause_after_step and not self.complete:
                raise Paused
        step = self.step = Step(self.position)
        order, self.batches.iteration = self.batches.order, self.position.iter + 1
        self.enter_phase('data')
        try:
            fetched = order.fetch()
        except Exception:
            step.indices = self.batches.feeds[id(self.loader)].indices_awaited
            raise
        step.reopened_loader, order.ran_out = order.ran_out, fetched is None
        if fetched is None:
            self.step = None
            if self.by_epoch:
                self._epoch_exhausted()
            raise StopIteration
        step.position = self.position
        step.batch, step.indices = fetched
        return step.batch

    def _watch_validation_loader(self, loader: DataLoader) -> None:
        def iterate() -> Iterator[Any]:
            source = self.batches.side_pass(loader, 'validation')
            watched = self.validating

            def fetch() -> Any:
                fetched = next(source, None)
                if watched:
                    self.emit('on_validation_batch', fetched is not None)
                if fetched is None:
                    raise StopIteration
                return fetched.batch

            return LoaderIterator(fetch, loader)

        self.batches.attach(loader, iterate)
