"""`SafeValidationHook` on MMCV 1.x."""
from __future__ import annotations

import contextlib
import functools
import json
import os
import uuid
from pathlib import Path
from typing import Any, Callable, Iterator

from ...base.arguments import is_url
from ...base.patching import Patches, class_names
from ...logs.resumer import LogResumer
from ...run.events import Listener, Step
from ...run.metrics import Metric, Metrics, Scores
from ...run.protocol import Run
from ...run.state import Checkpoint
from ...validation import code, pending_files
from ...validation.adapter import Adapter, OtherBatches, Trial
from ...validation.logbook import numbers_in
from ...validation.records import Validation
from ...validation.scorer import Scorer
from . import evaluation_code, internals
from .metrics import LegacyMetrics
from .parts import LoggerHook

_TAKE_PAST_STEPS = {'TextLoggerHook', 'TensorboardLoggerHook', 'MlflowLoggerHook',
                    'ClearMLLoggerHook'}
_CANDIDATE = 'candidate.pth'
_BATCHES = 'eval_iter_num'
_RESULTS = 'latest_results'  # where mmdet's EvalHook leaves the predictions for its W&B hook


class _LaterScore:
    """What `evaluate` returns in place of the score by which the best checkpoint is chosen."""

    def __init__(self, results: Any) -> None:
        self.results = results
        self.tested = False  # then the hook would not save for a score of 0
        self.offered = False  # to `_save_ckpt`

    def __bool__(self) -> bool:
        self.tested = True
        return True


class _Enough(BaseException):
    """Ends an evaluation before it collects or scores anything."""


def _then_enough(batches: list[Any]) -> Iterator[Any]:
    yield from batches
    raise _Enough


def _log_scores_without_a_time(log: Callable[[Any], None], runner: Any) -> None:
    """A timer that runs after the evaluation makes the scores look like a row of training."""
    if 'data_time' not in runner.log_buffer.output:
        runner.log_buffer.output.pop('time', None)
    log(runner)


class LegacyAdapter(Adapter, Listener):
    _scorer: Scorer

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._runner = run.runner
        self._metrics: LegacyMetrics = run.shared(Metrics)  # type: ignore[assignment]
        self._intercepting = False
        self._later: _LaterScore | None = None
        self._silence = Patches()

    @property
    def _loggers(self) -> list[Any]:
        return [hook for hook in self._run.hooks if isinstance(hook, LoggerHook)]

    def attach(self, scorer: Scorer) -> None:
        self._scorer, run = scorer, self._run
        run.around_evaluation = self._validate
        for hook in self._metrics.hooks:
            run.patches.wrap(hook, 'evaluate', functools.partial(self._evaluate, hook))
            if hasattr(hook, 'save_best'):
                internals.wrap_saving_of_the_best(run.patches, hook, self._save_if_best)
            if run.ranks.size > 1 and getattr(hook, 'tmpdir', '') is None:
                self._choose_way_to_collect(hook)
        if not all(getattr(hook, 'by_epoch', True) for hook in self._metrics.hooks):
            for logger in self._loggers:
                run.patches.wrap(logger, 'log', _log_scores_without_a_time)

    def _choose_way_to_collect(self, hook: Any) -> None:
        """Stock collects in each rank's own idea of the work dir, which may be relative."""
        run = self._run
        name = run.ranks.share(f'.mm_trainhooks.{uuid.uuid4().hex[:8]}')
        run.ranks.decide((run.work_dir / name).touch)
        own, shared = map(all, zip(*run.ranks.all_gather([
            os.path.exists(Path(folder, name)) for folder in (run.runner.work_dir, run.work_dir)])))
        run.ranks.decide((run.work_dir / name).unlink)
        if shared and not own:
            run.patches.set(hook, 'tmpdir', str(run.work_dir / '.eval_hook'))
        elif not own and not getattr(hook, 'gpu_collect', True):
            run.say('Predictions are collected through the process group, because not every '
                    'rank sees the work dir.')
            run.patches.set(hook, 'gpu_collect', True)

    # Where the metrics run.

    def _validate(self, hook: Any, evaluate: Callable[[], Any]) -> Any:
        scorer, runner = self._scorer, self._runner
        self._later = self._mark_of_training = None
        if scorer.kept_work is not None and self._metrics.hooks == [hook]:
            return self._score_kept(hook, evaluate, scorer.kept_work)
        self._intercepting = hook in self._metrics.hooks and not scorer.runs_in_the_trainer(
            [self._metrics.as_function(hook)], 'evaluate', self._reason_for_the_trainer(hook))
        try:
            with scorer.ranks.meeting_before_collectives():
                result = evaluate()
        finally:
            later, self._later, self._intercepting = self._later, None, False
        # The other ranks wait here if rank 0 has computed the metric itself.
        if not scorer.ranks.share(later is not None):
            return result
        work: list[tuple[Metric, Any]] = (
            [] if later is None else [(self._metrics.as_function(hook), later.results)])
        validation = scorer.validation
        validation.context.update(
            hook=self._metrics.hooks.index(hook), counters=self._counters(),
            offered=later is not None and later.offered, tested=later is not None and later.tested,
            output=numbers_in(runner.log_buffer.output))
        if scorer.must_wait():
            alone = self._metrics.hooks == [hook]  # a relaunch could not tell whose they are
            self._score_now(work, alone and self._prediction_left_no_trace())
            return result
        validation.context.update(rates=self._rates())
        scorer.score_later(work)
        runner.log_buffer.clear_output()
        for logger in () if hook.by_epoch else self._loggers:  # or they would log an empty row
            self._silence.set(logger, 'log', lambda runner: None)
        return result

    def on_validation_batch(self, run: Run, more: bool) -> None:
        if self._intercepting and self._mark_of_training is None and self._run.batches.seeds:
            self._mark_of_training = self._mark_training()

    def _mark_training(self) -> list[Any]:
        patches = Patches()
        for hook in self._metrics.hooks:
            patches.set(hook, _RESULTS, None)  # a relaunch puts the kept predictions there
        try:
            return super()._mark_training()
        finally:
            patches.undo()

    def _score_now(self, work: list[tuple[Metric, Any]], keep: bool) -> None:
        scorer = self._scorer
        scores = scorer.score_now(work, keep)
        if scorer.failure:
            self._runner.log_buffer.output.pop(_BATCHES, None)
        elif self._run.ranks.is_main:
            self._take_scores(scorer.validation, scores, scorer.folder(scorer.validation))

    def _score_kept(self, hook: Any, evaluate: Callable[[], Any],
                    work: list[tuple[Metric, Any]]) -> Any:
        """Repeats what the hook does before its first batch, as it may broadcast BN's buffers."""
        validation, patches = self._scorer.validation, Patches()
        patches.set(hook, 'dataloader', OtherBatches(hook.dataloader, _then_enough([])))
        try:
            with contextlib.suppress(_Enough):
                return evaluate()  # if it ends, it has validated with some other loader
        finally:
            patches.undo()
        if self._run.ranks.is_main:
            if hasattr(hook, _RESULTS):
                setattr(hook, _RESULTS, work[0][1])
            validation.context.update(self._scorer.kept_context)
            self._runner.log_buffer.output.update(validation.context['output'])
        self._score_now(work, False)
        return None

    def _reason_for_the_trainer(self, hook: Any) -> str | None:
        if not hasattr(hook, 'eval_kwargs'):
            return f'{type(hook).__name__} is no EvalHook'
        if hook.eval_kwargs.get('show'):
            return 'the evaluation shows its results'
        if hook.save_best and (is_url(str(getattr(hook, 'out_dir', ''))) or any(
                each.__name__ == 'save_checkpoint' for each in code.of_class(type(self._runner)))):
            return 'the best checkpoint is not saved as a plain local file'
        return evaluation_code.own_use_of_scores(hook)

    def _evaluate(self, hook: Any, stock: Callable[..., Any], runner: Any, *args: Any,
                  **kwargs: Any) -> Any:
        if self._intercepting:
            self._later = _LaterScore(args[0] if args else kwargs['results'])
            return self._later if hook.save_best else None
        try:
            return stock(runner, *args, **kwargs)
        except KeyError as error:
            # EvalHook has put the scores into the log buffer by the time that it picks one.
            buffer = runner.log_buffer
            if not buffer.ready or error.args != (getattr(hook, 'key_indicator', None),):
                raise
            self.warn_of_unknown_key(hook.key_indicator, {
                name: value for name, value in buffer.output.items() if name != _BATCHES})
            return None

    def _save_if_best(self, stock: Callable[..., None], runner: Any, key_score: Any) -> None:
        if isinstance(key_score, _LaterScore):
            key_score.offered = True
            folder = self._scorer.folder(self._scorer.validation)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                runner.save_checkpoint(str(folder), _CANDIDATE, create_symlink=False)
            except OSError as error:  # stock would not have written unless they are the best
                self._run.warn(f'These weights cannot become the best checkpoint: {error}')
        elif key_score is not None:
            stock(runner, key_score)

    def metrics_of(self, validation: Validation) -> list[Metric]:
        return [self._metrics.as_function(self._metrics.hooks[validation.context['hook']])]

    def reader_of_scores(self) -> str | None:
        run, logs = self._run, self._run.find(LogResumer)
        for hook in run.hooks:
            if evaluation_code.reads_scores(code.of_hook(hook)):
                return f'{type(hook).__name__} reads them'
        if evaluation_code.reads_scores(code.of_class(type(self._runner))):
            return f'{type(self._runner).__name__} may read them'
        for hook in self._loggers:
            if not class_names(hook) & _TAKE_PAST_STEPS and not (
                    'WandbLoggerHook' in class_names(hook)
                    and logs and (logs.trackers or not run.ranks.is_main)):
                return f'{type(hook).__name__} may refuse a step that is in the past'
        return self._reader_of_the_metric(
            [*run.evaluators, *(each for hook in self._metrics.hooks
                                for each in (hook.dataloader, hook.dataloader.dataset))],
            {'EvalHook', 'DistEvalHook'})

    def on_step_end(self, run: Run, step: Step) -> None:
        self._silence.undo()

    def on_step_begin(self, run: Run, step: Step) -> None:
        self._silence.undo()  # an evaluation that a resume has caught up on has no step

    def on_close(self, run: Run) -> None:
        self._silence.undo()

    # The scores come late.

    def _counters(self) -> list[int]:
        return [self._runner.iter, self._runner.epoch, self._runner.inner_iter]

    def _rates(self) -> dict[str, Any]:
        """Loggers put these beside the scores."""
        rates = {}
        for name in ('current_lr', 'current_momentum'):
            with contextlib.suppress(RuntimeError):  # the runner has no optimizer
                rates[name] = json.loads(json.dumps(getattr(self._runner, name)(), default=float))
        return rates

    @contextlib.contextmanager
    def as_at(self, validation: Validation) -> Iterator[None]:
        now = self._counters()
        internals.set_counters(self._runner, *validation.context['counters'])
        try:
            yield
        finally:
            internals.set_counters(self._runner, *now)

    def deliver(self, validation: Validation, scores: Scores, folder: Path) -> None:
        runner, patches = self._runner, Patches()
        self._silence.undo()
        if not self._run.ranks.is_main or validation.context['hook'] >= len(self._metrics.hooks):
            return
        patches.set(runner, 'log_buffer', type(runner.log_buffer)())
        patches.set(runner, 'mode', 'train')
        patches.set(runner, 'data_loader', self._run.loader)
        for name, rates in validation.context['rates'].items():
            patches.set(runner, name, lambda rates=rates: rates)
        try:
            runner.log_buffer.output.update(validation.context['output'])
            runner.log_buffer.output.pop('time', None)  # loggers take it for a row of training
            self._take_scores(validation, scores, folder)
            for hook in self._loggers:
                self._run.call('after_train_epoch', functools.partial(hook.log, runner))
        finally:
            patches.undo()

    def _take_scores(self, validation: Validation, scores: Scores, folder: Path) -> None:
        """Has the EvalHook go on from where its dataset returns the scores."""
        runner, patches, context = self._runner, Patches(), validation.context
        hook = self._metrics.hooks[context['hook']]

        def save(out_dir: str, filename_tmpl: str, **_: Any) -> None:
            pending_files.save_edited(self._run, folder / _CANDIDATE, Path(out_dir, filename_tmpl),
                                      self._note_best)

        patches.set(hook.dataloader.dataset, 'evaluate', lambda *args, **kwargs: scores)
        patches.set(runner, 'save_checkpoint', save)
        try:
            key_score = self._evaluate(hook, functools.partial(type(hook).evaluate, hook), runner,
                                       None)
            if context['offered'] and (key_score or not context['tested']):
                internals.save_if_best(hook, runner, key_score)
        finally:
            patches.undo()

    def _note_best(self, checkpoint: Checkpoint) -> None:
        checkpoint['meta'].setdefault('hook_msgs', {}).update(
            (key, value) for key, value in self._runner.meta['hook_msgs'].items()
            if key.startswith('best'))

    # The check before training.

    def trials(self) -> list[Trial]:
        # An evaluation that is cut short may leave the weights of a hook's average swapped in.
        run, changes = self._run, [vars(self._runner)]
        return [Trial(hook.dataloader, functools.partial(self._predict, hook), changes)
                for hook in self._metrics.hooks
                if (getattr(hook, 'start', None) or getattr(hook, 'interval', 1))
                <= ((run.max_epochs or 0) if hook.by_epoch else run.max_iters)
                and _predicts_from_its_loader(hook)]

    def _predict(self, hook: Any, batches: list[Any]) -> None:
        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Enough

        patches = Patches()
        patches.set(hook, 'dataloader', OtherBatches(hook.dataloader, _then_enough(batches)))
        patches.set(hook, 'evaluate', stop)
        patches.set(self._runner, 'log_buffer', type(self._runner.log_buffer)())
        internals.wrap_evaluation_schedule(patches, hook, lambda *args: True)
        try:
            with contextlib.suppress(_Enough):
                internals.evaluate_now(hook, self._runner)
        finally:
            patches.undo()


def _predicts_from_its_loader(hook: Any) -> bool:
    functions = code.called_from(hook, ['_do_evaluate'])
    own = [each for each in functions if each.__name__ == '_do_evaluate']
    return not own or bool(code.names(own) & {'dataloader', 'super'})
